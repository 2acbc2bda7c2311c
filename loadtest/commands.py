#!/usr/bin/env python3
"""Times `lamina sandbox exec -- true` in a running sandbox, beside `msb exec`."""

from home import Home
from layouts import SMALL_BYTES, write_layer
from measure import Contender, compare, has, judge, parse_options, run, scratch
from msb import again_in_outer_vm, kvm_works, load, msb_env, msb_sandbox, native_msb


def true_after(command: list[str], env: dict[str, str]) -> Contender:
    return lambda _: run([*command, "--", "true"], env)


def main() -> None:
    options = parse_options(__doc__)
    if not all([has("crosvm"), has("msb")]):
        return
    if not kvm_works():
        return again_in_outer_vm(__file__, options)

    with scratch() as folder:
        home = Home(options.lamina, folder / "home", folder / "store")
        write_layer(folder / "small", SMALL_BYTES)
        home.add_images(folder / "small", {"small": []})
        with (
            home.sandbox("small", "--vmm=crosvm") as ours,
            msb_sandbox(folder, load(folder / "small", folder)) as theirs,
        ):
            contenders = {
                "lamina": true_after([home.lamina, "sandbox", "exec", ours.id], home.env),
                "msb": true_after([native_msb(), "exec", "--no-stdin", theirs], msb_env(folder)),
            }
            results = compare("Running `true` on KVM", contenders, options.rounds)
    judge("Time, against msb exec", results["lamina"].seconds / results["msb"].seconds, at_most=0.5)


if __name__ == "__main__":
    main()
