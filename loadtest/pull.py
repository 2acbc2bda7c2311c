#!/usr/bin/env python3
"""Times a cold `lamina image pull` from a loopback registry, beside microsandbox's."""

import sys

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
        if has("msb"):
            pull = [native_msb(), "pull", "--insecure", "--quiet", image]
            contenders["msb"] = cold(pull, "MSB_HOME")
        results = compare(f"Pulling {options.layer.name}", contenders, options.rounds)
    if peer := results.get("msb"):
        judge("Time, against msb pull", results["lamina"].seconds / peer.seconds, at_most=0.8)


if __name__ == "__main__":
    main()
