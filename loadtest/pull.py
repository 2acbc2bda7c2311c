#!/usr/bin/env python3
"""Times a cold `lamina image pull` from a loopback registry, beside a conversion and microsandbox."""

import sys

import convert
from measure import Contender, compare, has, judge, parse_options, run, without_settings
from msb import native_msb
from registry import serving


def cold(command: list[str], home_variable: str) -> Contender:
    """Runs `command` with an empty home."""
    env = without_settings()
    return lambda folder: run(command, env | {"HOME": str(folder), home_variable: str(folder)})


def main() -> None:
    options = parse_options(__doc__)
    if not has("docker-registry"):
        sys.exit(1)
    with serving(options.layer) as image:
        contenders = {"lamina": cold([options.lamina, "image", "pull", image], "LAMINA_HOME")}
        contenders["lamina convert"] = convert.lamina(options, options.layer)
        if has("msb"):
            pull = [native_msb(), "pull", "--insecure", "--quiet", image]
            contenders["msb"] = cold(pull, "MSB_HOME")
        results = compare(f"Pulling {options.layer.name}", contenders, options.rounds)
    ours = results["lamina"].seconds
    judge("Time, against lamina convert", ours / results["lamina convert"].seconds, at_most=1.4)
    if peer := results.get("msb"):
        judge("Time, against msb pull", ours / peer.seconds, at_most=0.45)


if __name__ == "__main__":
    main()
