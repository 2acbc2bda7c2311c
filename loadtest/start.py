#!/usr/bin/env python3
"""Times `lamina run` beside a bare boot and microsandbox, and across depths and sizes."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bare import Bare
from home import IN_MEMORY, MACHINE, Home
from layouts import SMALL_BYTES, marker, write_layer
from measure import (
    Contender,
    Options,
    Sample,
    compare,
    has,
    judge,
    option_parser,
    options_from,
    run,
    scratch,
)
from msb import again_in_outer_vm, kvm_works, load, msb_env, native_msb

LAYERS = 127
LARGE_BYTES = 5_000_000_000
PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def empty_home(options: Options, boot: str = "cold") -> Iterator[Home]:
    with scratch() as folder:
        yield Home(options.lamina, folder / "home", folder / "store", boot)


def require_template(home: Home, image: str, *flags: str) -> None:
    """A start that fell back to a cold boot would else be timed as one from a template."""
    with home.sandbox(image, "--boot=auto", *flags) as sandbox:
        if why := home.inspect("sandbox", "inspect", sandbox.id)["cold_boot_reason"]:
            sys.exit(f"a sandbox booted cold, since {why}")


def lamina(home: Home, image: str, *flags: str) -> Contender:
    command = [home.lamina, "run", "--pull=never", *MACHINE, *flags, image, "--", "true"]
    return lambda _: run_with_orphans(command, home.env)


def run_with_orphans(command: list[str], env: dict[str, str]) -> Sample:
    """A supervisor can outlive the CLI by a moment. Its CPU time, and its VMM's, still count."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    sample = run(command, env)
    with suppress(ChildProcessError):
        while True:
            _, _, usage = os.wait4(-1, 0)
            sample = replace(
                sample,
                cpu_seconds=sample.cpu_seconds + usage.ru_utime + usage.ru_stime,
                peak_bytes=max(sample.peak_bytes, usage.ru_maxrss * 1024),
            )
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    return sample


def against_the_floor(options: Options) -> None:
    with empty_home(options) as home, scratch() as folder:
        print(home.ask("doctor"), flush=True)
        home.add_images(options.layer, {"reference": []})
        vmms = ["qemu"] if has("qemu-system-x86_64") else []
        vmms += ["crosvm"] if kvm_works() and has("crosvm") else []
        for vmm in vmms:
            bare = Bare.like(home, "reference", vmm, folder / vmm)
            contenders = {
                "a cold run": lamina(home, "reference", f"--vmm={vmm}"),
                "with a tmpfs upper": lamina(home, "reference", f"--vmm={vmm}", IN_MEMORY),
                "bare": bare.boot,
            }
            if vmm == "qemu":
                contenders["plain q35"] = bare.plain_q35(folder).boot
            results = compare(f"Starting {options.layer.name} on {vmm}", contenders, options.rounds)
            ours, in_memory, floor, *_ = (result.seconds for result in results.values())
            judge("A cold run, against a bare boot", ours / floor, at_most=1.15)
            judge("A disk upper, against a tmpfs", ours / in_memory, at_most=1.1)
            if plain := results.get("plain q35"):
                judge("A bare boot, against plain q35", floor / plain.seconds, at_most=0.67)


def across_images(options: Options) -> None:
    with empty_home(options, "auto") as home, scratch() as folder:
        write_layer(folder / "small", SMALL_BYTES)
        more = [marker(str(number)) for number in range(1, LAYERS)]
        home.add_images(folder / "small", {"small": [], "deep": more})
        write_layer(folder / "large", LARGE_BYTES)
        home.add_images(folder / "large", {"large": []})
        if max(blob["size_bytes"] for blob in home.inspect("cache", "ls", "--json")) < LARGE_BYTES:
            sys.exit("the large image's blob is smaller than its files")
        for image in ["small", "large"]:
            require_template(home, image)
        # Otherwise the disk would still be writing that blob during the first rounds.
        run(["sync", "--file-system", home.folder])

        contenders = {
            "1 layer, 5 MB": lamina(home, "small"),
            f"{LAYERS} layers": lamina(home, "deep"),
            f"{LAYERS} layers, stacked": lamina(home, "deep", "--rootfs=stacked"),
            "5 GB": lamina(home, "large"),
        }
        results = compare("Starting deep and large images", contenders, options.rounds)
    small, deep, stacked, large = (result.seconds for result in results.values())
    judge(f"{LAYERS} layers, against 1", deep / small, at_most=1.1)
    print(f"The same with --rootfs=stacked: {stacked / small:.2f}")
    judge("5 GB, against 5 MB", large / small, at_most=1.2)


def microsandbox(layer: Path, folder: Path) -> Contender:
    flags = ["--pull=never", "--no-net", "--no-stdin", *MACHINE]
    command = [native_msb(), "run", *flags, load(layer, folder), "--", "true"]
    return lambda _: run(command, msb_env(folder))


def beside_microsandbox(options: Options) -> None:
    if not all([has("crosvm"), has("msb")]):
        return
    if not kvm_works():
        return again_in_outer_vm(__file__, options, "--only=peer")

    with empty_home(options) as home, scratch() as folder:
        write_layer(folder / "small", SMALL_BYTES)
        home.add_images(folder / "small", {"small": []})
        require_template(home, "small", "--vmm=crosvm")
        contenders = {
            "from a template": lamina(home, "small", "--vmm=crosvm", "--boot=auto"),
            "cold": lamina(home, "small", "--vmm=crosvm"),
            "bare": Bare.like(home, "small", "crosvm", folder / "bare").boot,
            "msb run": microsandbox(folder / "small", folder),
        }
        results = compare("Starting a 5 MB image on crosvm", contenders, options.rounds)
    ours, cold, floor, peer = (result.seconds for result in results.values())
    judge("A cold run, against a bare boot", cold / floor, at_most=1.15)
    judge("A run from a template, against a cold one", ours / cold, at_most=0.65)
    judge("A run from a template, against msb run", ours / peer, at_most=0.4)


def main() -> None:
    parts = {"floor": against_the_floor, "images": across_images, "peer": beside_microsandbox}
    parser = option_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="parts")
    options, given = options_from(parser)
    for name, part in parts.items():
        if name in given.only:
            part(options)


if __name__ == "__main__":
    main()
