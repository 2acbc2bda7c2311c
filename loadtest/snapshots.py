#!/usr/bin/env python3
"""Measures snapshots, pauses and forks on QEMU, and on crosvm beside microsandbox's."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from footprint import SAVED_PAGES, cached, files_in, unshared_ram
from home import MACHINE, Home, Sandbox
from measure import (
    MIB,
    Contender,
    Options,
    Sample,
    compare,
    has,
    judge,
    option_parser,
    options_from,
    run,
)
from msb import kvm_works, msb_env, native_msb, nested, pulled_by_both, settle_in_outer_vm
from start import empty_home, run_with_orphans

IMAGE = "reference"
QEMU = "--vmm=qemu"
IMPORTS = "import asyncio, decimal, http.server, multiprocessing, pydoc, sqlite3, ssl, unittest"
SERVER = """
import os
os.mkfifo("/tmp/answer")
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    with open("/tmp/answer", "w") as answer:
        print(decimal.Decimal(6) * 7, file=answer)
        os.mkfifo("/tmp/next")
        os.rename("/tmp/next", "/tmp/answer")
"""
ASK = ["sh", "-c", 'read answer </tmp/answer; test "$answer" = 42']
TICKER = "import time\nwhile True: print(); time.sleep(0.005)"
FORKS = 20
HELD_MIB = 300
IDLE_SECONDS = 45
ROUNDS = 50


def python(preparation: str = "") -> list[str]:
    """Leaves a Python behind that answers `ASK`."""
    return ["python3", "-c", f"{IMPORTS}\n{preparation}\n{SERVER}"]


@contextmanager
def prepared(home: Home, image: str, *flags: str, preparation: str = "") -> Iterator[Sandbox]:
    with home.sandbox(image, *flags) as sandbox:
        home.ask("sandbox", "exec", sandbox.id, "--", *python(preparation))
        yield sandbox


def timed(command: list[str], undo: list[str], env: dict[str, str]) -> Contender:
    def contender(_: Path) -> Sample:
        sample = run(command, env)
        run(undo, env)
        return sample

    return contender


def first_answer(home: Home, image: str, vmm: str, rounds: int, at_most: float) -> None:
    with prepared(home, image, f"--vmm={vmm}") as sandbox:
        home.ask("snapshot", "create", sandbox.id, "warm")
    warm = [home.lamina, "run", "--snapshot=warm", "--", *ASK]
    cold = [home.lamina, "run", "--pull=never", *MACHINE, f"--vmm={vmm}", "--boot=cold", image]
    cold += ["--", "python3", "-c", f"{IMPORTS}; print(decimal.Decimal(6) * 7)"]
    contenders: dict[str, Contender] = {
        "from a snapshot": lambda _: run_with_orphans(warm, home.env),
        "a cold boot and import": lambda _: run_with_orphans(cold, home.env),
    }
    ours, floor = compare(f"Python's first answer on {vmm}", contenders, rounds).values()
    judge("From a snapshot, against cold", ours.seconds / floor.seconds, at_most)


def answer(home: Home, options: Options) -> None:
    first_answer(home, IMAGE, "qemu", options.rounds, at_most=0.1)


def longest_silence(home: Home, sandbox: Sandbox, *words: str) -> Sample:
    """Of a command that writes all the time, while `lamina` does as `words` say."""
    command = [home.lamina, "exec", sandbox.id, "python3", "-uc", TICKER]
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, env=home.env, stdout=subprocess.PIPE) as ticker,
    ):
        taken, times, lines_since = None, [], 0
        for _ in ticker.stdout or []:
            times.append(time.perf_counter())
            taken = taken or pool.submit(home.ask, *words)
            # It may have ended just before the line that ends the silence.
            lines_since = lines_since + 1 if taken.done() else 0
            if lines_since > 20:
                ticker.terminate()
                break
        if not taken:
            sys.exit("the command wrote nothing")
        taken.result()
    return Sample(max(later - earlier for earlier, later in itertools.pairwise(times)), 0, 0)


def standstill(home: Home, options: Options) -> None:
    def with_memory(size: str) -> Contender:
        def contender(_: Path) -> Sample:
            with prepared(home, IMAGE, QEMU, f"--memory={size}") as sandbox:
                sample = longest_silence(home, sandbox, "snapshot", "create", sandbox.id, "still")
            home.ask("snapshot", "rm", "still")
            return sample

        return contender

    contenders = {size: with_memory(size) for size in ["512M", "4G"]}
    small, large = compare("Standing still for a snapshot", contenders, options.rounds).values()
    judge("4 GiB against 512 MiB", large.seconds / small.seconds, at_most=1.5)


def density(home: Home, _: Options) -> None:
    hold = f"import random; held = [random.randbytes(1 << 20) for _ in range({HELD_MIB})]"
    with ExitStack() as held:
        with prepared(home, IMAGE, QEMU, preparation=hold) as parent:
            names = home.ask("sandbox", "fork", f"--count={FORKS}", parent.id).split()
            held.callback(home.ask, "sandbox", "rm", "--force", *names)
        for name in names:
            home.ask("exec", name, *ASK)
        time.sleep(IDLE_SECONDS)
        own = sum(unshared_ram(home.find(name).vmm_pid) for name in names)
        folders = (home.folder / "sandboxes").iterdir()
        shared = cached([path for path in files_in(*folders) if SAVED_PAGES in str(path)])
    print(f"\n{FORKS} idle forks share {shared / MIB:.0f} MiB, and each has", end=" ")
    print(f"{own / FORKS / MIB:.1f} MiB of its own")
    judge(f"Copies of the {HELD_MIB} MiB", (own + shared) / MIB / HELD_MIB, at_most=1.5)


def growth(home: Home, _: Options) -> None:
    def stored() -> int:
        return sum(path.stat().st_size for path in files_in(home.store))

    sizes = [stored()]
    with prepared(home, IMAGE, QEMU) as sandbox:
        for name in ["first", "second"]:
            time.sleep(5)
            home.ask("snapshot", "create", sandbox.id, name)
            sizes.append(stored())
    first, second = ((after - before) / MIB for before, after in itertools.pairwise(sizes))
    print(f"\nA first snapshot adds {first:.1f} MiB to the store, and a second {second:.2f} MiB")
    judge("The second, in percent of the first", 100 * second / first, at_most=5)


def rounds(home: Home, _: Options) -> None:
    """Each round goes on with the fork, so the line of saves grows."""
    times: dict[str, list[float]] = {"pause": [], "resume": [], "fork": []}
    with prepared(home, IMAGE, QEMU) as sandbox:
        name = home.ask("sandbox", "fork", sandbox.id).strip()
    try:
        for _round in range(ROUNDS):
            for step, seconds in times.items():
                start = time.perf_counter()
                printed = home.ask("sandbox", step, name)
                seconds.append(time.perf_counter() - start)
            home.ask("sandbox", "rm", "--force", name)
            name = printed.strip()
            home.ask("exec", name, *ASK)
    finally:
        home.ask("sandbox", "rm", "--force", name)
    print(f"\n{ROUNDS} rounds\n\n| | The first ten | The last ten |\n|---|---|---|")
    for step, seconds in times.items():
        first, last = statistics.median(seconds[:10]), statistics.median(seconds[-10:])
        print(f"| {step} | {first:.2f} s | {last:.2f} s |")


def beside_microsandbox(home: Home, image: str, count: int) -> None:
    first_answer(home, image, "crosvm", count, at_most=0.3)
    msb, env, ours = native_msb(), msb_env(home.folder.parent), home.lamina
    with ExitStack() as held:
        name = held.enter_context(prepared(home, image, "--vmm=crosvm")).id
        run([msb, "create", "--name=peer", "--no-net", "--pull=never", *MACHINE, image], env)
        held.callback(run, [msb, "remove", "--force", "peer"], env)
        run([msb, "exec", "peer", "--", *python()], env)
        take = [msb, "snapshot", "create", "--sandbox=peer", "--full"]
        run([*take, "warm"], env)
        remove = ["rm", "--force", "copy"]
        calls = {
            "A snapshot": (
                timed(
                    [ours, "snapshot", "create", name, "timed"],
                    [ours, "snapshot", "rm", "timed"],
                    home.env,
                ),
                [*take, "timed"],
                [msb, "snapshot", "remove", "--force", "peer:timed"],
            ),
            "A restore": (
                timed(
                    [ours, "sandbox", "create", "--snapshot=warm", "--name=copy"],
                    [ours, *remove],
                    home.env,
                ),
                [msb, "restore", "peer:warm", "--name=copy"],
                [msb, *remove],
            ),
            "A fork": (
                timed([ours, "sandbox", "fork", "--name=copy", name], [ours, *remove], home.env),
                [msb, "fork", "peer", "--name=copy"],
                [msb, *remove],
            ),
        }
        for title, (lamina, command, undo) in calls.items():
            contenders = {"Lamina": lamina}
            tried = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
            subprocess.run(undo, env=env, capture_output=True, check=False)
            if tried.returncode == 0:
                contenders["microsandbox"] = timed(command, undo, env)
            else:
                print(f"\nLeft out, since microsandbox fails: {tried.stderr.strip()}")
            mine, *peers = compare(f"{title} on crosvm", contenders, count).values()
            for peer in peers:
                judge("Lamina, against microsandbox", mine.seconds / peer.seconds, at_most=1)


def peer(options: Options) -> None:
    if all([has("crosvm"), has("msb")]):
        with pulled_by_both(options) as (home, image):
            if kvm_works():
                beside_microsandbox(home, image, options.rounds)
            else:
                print(nested(__file__, home, json.dumps([image, options.rounds])))


def main() -> None:
    parts = {part.__name__: part for part in [answer, standstill, density, growth, rounds]}
    parser = option_parser(__doc__)
    names = [*parts, "peer"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="parts")
    options, given = options_from(parser)
    if chosen := [part for name, part in parts.items() if name in given.only]:
        with empty_home(options, "auto") as home:
            home.add_images(options.layer, {IMAGE: []})
            for part in chosen:
                part(home, options)
    if "peer" in given.only:
        peer(options)


if __name__ == "__main__":
    if inside := settle_in_outer_vm():
        beside_microsandbox(inside[0], *json.loads(inside[1]))
    else:
        main()
