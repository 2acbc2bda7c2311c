"""Runs the workloads on Lamina with crosvm and on microsandbox, which both need KVM.

Where KVM is unusable, the images are pulled here and this file then runs in `scripts/outer-vm`.
"""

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
from measure import Options, run, scratch, without_settings
from registry import serving
from turns import Boot, Guest, Plan, Results, Times, on_lamina, take_turns, through_cli

OUTER_VM = Path(__file__).parent.parent / "scripts/outer-vm"
OUTER_VM_SECONDS = 24 * 3600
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


def beside_microsandbox(options: Options, plan: Plan) -> Results:
    with scratch() as homes, scratch() as store:
        (homes / "msb").mkdir()
        home = Home(options.lamina, homes / "lamina", store)
        with serving(options.layer) as image:
            home.ask("image", "pull", image)
            run([native_msb(), "pull", "--insecure", "--quiet", image], msb_env(homes))
        if kvm_works():
            return compare(home, image, plan)
        job = json.dumps([home.lamina, str(home.folder), str(store), image, asdict(plan)])
        env = {"OUTER_VM_SECONDS": str(OUTER_VM_SECONDS)} | os.environ
        command = [str(OUTER_VM), sys.executable, __file__, job]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"the outer VM failed: {done.stdout}")
    found = json.loads(done.stdout.rpartition(RESULTS)[2])
    return {name: {who: Times(**each[who]) for who in each} for name, each in found.items()}


@contextmanager
def on_microsandbox(homes: Path, image: str) -> Iterator[Guest]:
    """`msb run` does not stream its input."""
    env = msb_env(homes)
    run([native_msb(), "create", "--name=bench", "--no-net", "--pull=never", *MACHINE, image], env)
    try:
        with through_cli([native_msb(), "exec", "--quiet", "--stream", "bench"], env) as guest:
            yield guest
    finally:
        run([native_msb(), "remove", "--force", "bench"], env)


def compare(home: Home, image: str, plan: Plan) -> Results:
    homes = home.folder.parent
    contenders: dict[str, Boot] = {
        "Lamina": on_lamina(home, image, "--vmm=crosvm"),
        "microsandbox": lambda: on_microsandbox(homes, image),
    }
    return take_turns(plan, contenders, [home.folder / "cache", homes / "msb/cache"])


def in_outer_vm(job: str) -> None:
    lamina, folder, store, image, plan = json.loads(job)
    home = Home(lamina, Path(folder), Path(store))
    # Both homes move to ext4, as on a real host. microsandbox's must keep its path.
    homes, copy = home.folder.parent, Path(os.environ["TMPDIR"], "homes")
    run(["cp", "--archive", homes, copy])
    run(["mount", "--bind", copy, homes])
    print(RESULTS + json.dumps(compare(home, image, Plan(**plan)), default=asdict))


if __name__ == "__main__":
    in_outer_vm(sys.argv[1])
