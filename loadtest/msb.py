"""Runs the workloads on Lamina with crosvm and on microsandbox, which both need KVM.

Where KVM is unusable, the images are pulled here and this file then runs in `scripts/outer-vm`.
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from home import MACHINE, Home
from layouts import write_layout
from measure import Options, run, scratch, without_settings
from registry import serving
from turns import Boot, Guest, Plan, Results, Times, on_lamina, take_turns, through_cli

OUTER_VM = Path(__file__).parent.parent / "scripts/outer-vm"
OUTER_VM_SECONDS = 24 * 3600
NESTED = "--in-outer-vm"
RESULTS = "results: "


def kvm_works() -> bool:
    """/dev/kvm can open on a machine whose CPU cannot run guests."""
    flags = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return flags is not None and os.access("/dev/kvm", os.W_OK)


def native_msb() -> str:
    """The wheel puts a Python script on PATH, whose start would be counted against msb."""
    found = Path(shutil.which("msb") or "msb").resolve()
    bundled = found.parent.parent.glob("lib/python*/site-packages/microsandbox/_bundled/bin/msb")
    return str(next(bundled, found))


def msb_env(homes: Path) -> dict[str, str]:
    return without_settings() | {"HOME": str(homes / "msb"), "MSB_HOME": str(homes / "msb")}


def load(layer: Path, homes: Path) -> str:
    """Makes microsandbox a home with an image of that layer, and returns the image's name."""
    # msb reads only the first member of a gzip file.
    (homes / "whole").write_bytes(gzip.compress(gzip.decompress(layer.read_bytes())))
    write_layout(homes / "layout", homes / "whole", {"small": []})
    archive = shutil.make_archive(str(homes / "layout"), "tar", homes / "layout")
    (homes / "msb").mkdir()
    run([native_msb(), "load", f"--input={archive}", "--tag=small:latest"], msb_env(homes))
    return "small:latest"


def again_in_outer_vm(script: str, options: Options, *flags: str) -> None:
    print("\nKVM is unusable here, so this runs in an emulated machine that has it.", flush=True)
    flags += (
        f"--lamina={options.lamina}",
        f"--layer={options.layer}",
        f"--rounds={options.rounds}",
    )
    if subprocess.call([OUTER_VM, sys.executable, script, *flags]) != 0:
        sys.exit("the outer VM failed")


@contextmanager
def pulled_by_both(options: Options) -> Iterator[tuple[Home, str]]:
    """A home, with microsandbox's beside it, and the name of the image that they have."""
    with scratch() as homes, scratch() as store:
        (homes / "msb").mkdir()
        home = Home(options.lamina, homes / "lamina", store)
        with serving(options.layer) as image:
            home.ask("image", "pull", image)
            run([native_msb(), "pull", "--insecure", "--quiet", image], msb_env(homes))
        yield home, image


def nested(script: str, home: Home, job: str) -> str:
    """What `script` prints in the outer VM, where `settle_in_outer_vm` gives it `home` and `job`."""
    env = {"OUTER_VM_SECONDS": str(OUTER_VM_SECONDS)} | os.environ
    command = [OUTER_VM, sys.executable, script, NESTED, home.lamina, home.folder, home.store, job]
    done = subprocess.run(
        list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"the outer VM failed: {done.stdout}")
    return done.stdout


def settle_in_outer_vm() -> tuple[Home, str] | None:
    """Moves the homes and the store to ext4, as on a real host. microsandbox's must keep its path."""
    if sys.argv[1:2] != [NESTED]:
        return None
    lamina, folder, store, job = sys.argv[2:]
    for number, path in enumerate([Path(folder).parent, Path(store)]):
        copy = Path(os.environ["TMPDIR"], f"copy{number}")
        run(["cp", "--archive", path, copy])
        run(["mount", "--bind", copy, path])
    return Home(lamina, Path(folder), Path(store)), job


def beside_microsandbox(options: Options, plan: Plan) -> Results:
    with pulled_by_both(options) as (home, image):
        if kvm_works():
            return compare(home, image, plan)
        printed = nested(__file__, home, json.dumps([image, asdict(plan)]))
    found = json.loads(printed.rpartition(RESULTS)[2])
    return {name: {who: Times(**each[who]) for who in each} for name, each in found.items()}


@contextmanager
def msb_sandbox(homes: Path, image: str) -> Iterator[str]:
    """Yields the name of a running sandbox."""
    env = msb_env(homes)
    run([native_msb(), "create", "--name=bench", "--no-net", "--pull=never", *MACHINE, image], env)
    try:
        yield "bench"
    finally:
        run([native_msb(), "remove", "--force", "bench"], env)


@contextmanager
def on_microsandbox(homes: Path, image: str) -> Iterator[Guest]:
    """`msb run` does not stream its input."""
    with (
        msb_sandbox(homes, image) as name,
        through_cli([native_msb(), "exec", "--quiet", "--stream", name], msb_env(homes)) as guest,
    ):
        yield guest


def compare(home: Home, image: str, plan: Plan) -> Results:
    homes = home.folder.parent
    contenders: dict[str, Boot] = {
        "Lamina": on_lamina(home, image, "--vmm=crosvm"),
        "microsandbox": lambda: on_microsandbox(homes, image),
    }
    return take_turns(plan, contenders, [home.folder / "cache", homes / "msb/cache"])


if __name__ == "__main__" and (inside := settle_in_outer_vm()):
    name, fields = json.loads(inside[1])
    print(RESULTS + json.dumps(compare(inside[0], name, Plan(**fields)), default=asdict))
