#!/usr/bin/env python3
"""Measures what sandboxes cost a host: in memory, in wake-ups, and after they have gone."""

import argparse
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import footprint
from baselines import Qemu
from footprint import context_switches, descriptors, memory, memory_files, status
from home import Home
from measure import MIB, Options, judge, option_parser, options_from, positive, scratch
from plot import Lines, save
from sharing import IMAGES, FullHost, Reading, base_size, fill_with_disks, full_of_sandboxes

IMAGE = next(iter(IMAGES))
PARTS = ["warm", "lazy", "lazy-burst", "virtio-blk", "guest", "churn"]
# A boot's deadline, though cancelled, can still wake a supervisor for this long.
IDLE_AFTER_SECONDS = 65
# Longer than tokio keeps an idle thread.
REST_SECONDS = 15
FREED_MIB = 200
RETURN_SECONDS = 30
CHURN_READINGS = 25
AGENT = "cat /proc/1/status; stat -Lc 'Program: %s' /proc/1/exe"


@dataclass(frozen=True)
class Report:
    panels: list[Lines] = field(default_factory=list)
    figures: dict[str, object] = field(default_factory=dict)

    def judge(self, what: str, value: float, at_most: float) -> None:
        self.figures[what] = value
        judge(what, value, at_most)


def count_wakeups(processes: dict[int, str], seconds: int) -> Counter[str]:
    before = {pid: context_switches(pid) for pid in processes}
    time.sleep(seconds)
    counts: Counter[str] = Counter()
    for pid, role in processes.items():
        after = context_switches(pid)
        counts[role] += sum(number - before[pid].get(task, 0) for task, number in after.items())
        # A thread that has ended woke to do so.
        counts[role] += len(before[pid].keys() - after.keys())
    return counts


def watch_idle(name: str, host: FullHost, seconds: int, report: Report) -> None:
    time.sleep(IDLE_AFTER_SECONDS)
    count = len(host.vmms)
    processes = host.ours | dict.fromkeys(host.vmms, "VMMs")
    wakeups = count_wakeups(processes, seconds)
    held: Counter[str] = Counter()
    for pid, role in processes.items():
        held[role] += memory(pid)
    held["memory files for the VMMs"] = memory_files(processes)

    print(f"\n{count} idle sandboxes on a {name} host, {host.lazy_guests} of them started lazily\n")
    print(f"| | MiB for each sandbox | Wake-ups in {seconds} s, in all |\n|---|---|---|")
    for role, size in held.items():
        print(f"| {role} | {size / count / MIB:.2f} | {wakeups.get(role, '')} |")
    print()
    ours = (held.total() - held["VMMs"]) / count / MIB
    report.judge(f"Our MiB for each idle sandbox, {name}", ours, at_most=5)
    report.judge(f"Our wake-ups, {name}", wakeups.total() - wakeups["VMMs"], at_most=0)


def show_sharing(hosts: dict[str, list[Reading]], base: int, report: Report) -> None:
    count = len(next(iter(hosts.values())))
    print(f"\nMiB held for {count} guests that have each read a base of {base / MIB:.0f} MiB\n")
    print("| | In the cache's files | In lazy files | In guests' page caches | Copies | Total |")
    print("|---|---|---|---|---|---|")
    for name, (*_, last) in hosts.items():
        places = (last.in_cache_files, last.in_lazy_files, last.in_guests)
        cells = " | ".join(f"{size / MIB:.0f}" for size in places)
        print(f"| {name} | {cells} | {last.images / base:.2f} | {last.total / MIB:.0f} |")
    print()
    for name, readings in hosts.items():
        report.figures[name] = [asdict(reading) for reading in readings]
        if name == "virtio-blk":
            continue
        # The most at any time, so that a host that reclaims idle pages flatters nothing.
        copies = max(reading.images for reading in readings) / base
        report.judge(f"Copies of the base at their peak, {name}", copies, at_most=1.15)
        if disks := hosts.get("virtio-blk"):
            ratio = readings[-1].total / disks[-1].total
            print(f"Total memory against virtio-blk, {name}: {ratio:.2f}")
    totals = {name: [each.total / MIB for each in readings] for name, readings in hosts.items()}
    title = "Host memory, when each guest reads the whole base"
    report.panels.append(Lines(title, "Guests", "MiB", list(range(1, count + 1)), totals))


def share(home: Home, options: Options, given: argparse.Namespace, report: Report) -> None:
    hosts = {}
    with scratch() as folder:
        for name in ["warm", "lazy", "lazy-burst"]:
            if name in given.parts:
                each = home if name == "warm" else replace(home, folder=folder / name)
                with full_of_sandboxes(each, given.sandboxes, name == "lazy-burst") as host:
                    hosts[name] = host.readings
                    watch_idle(name, host, given.idle_seconds, report)
        if "virtio-blk" in given.parts:
            qemu = Qemu(home, IMAGE, folder)
            hosts["virtio-blk"] = fill_with_disks(
                home, qemu, options.layer, folder, given.sandboxes
            )
    if hosts:
        show_sharing(hosts, base_size(home), report)


def agent_memory(facts: str) -> int:
    """Its program lies in a memory file system, so all of that counts."""
    return sum(footprint.field(facts, name) for name in ["RssAnon", "VmPTE", "Program"])


def look_at_one_guest(home: Home, report: Report) -> None:
    with home.sandbox(IMAGE, "--vmm=qemu") as sandbox:
        agent = agent_memory(home.shell(sandbox, AGENT))
        print()
        report.judge("The agent's MiB in the guest", agent / MIB, at_most=3)

        before = status(sandbox.vmm_pid, "RssAnon")
        home.shell(sandbox, f"head -c {FREED_MIB}M /dev/zero >/tmp/ballast")
        full = status(sandbox.vmm_pid, "RssAnon")
        home.shell(sandbox, "rm /tmp/ballast")
        time.sleep(RETURN_SECONDS)
        after = status(sandbox.vmm_pid, "RssAnon")
    print(
        f"The VMM has {before / MIB:.0f} MiB, {full / MIB:.0f} when its guest has filled "
        f"{FREED_MIB}, and {after / MIB:.0f} when {RETURN_SECONDS} s have passed since it freed them."
    )
    report.judge(
        "Freed memory that the VMM keeps, in %", 100 * (after - before) / (full - before), 10
    )


def resources(pid: int) -> dict[str, float]:
    return {
        "memory in MiB": (status(pid, "RssAnon") + status(pid, "VmSwap")) / MIB,
        "descriptors": descriptors(pid),
        "threads": status(pid, "Threads"),
    }


def churn(home: Home, count: int, report: Report) -> None:
    """The first tenth warms the daemon up. The two readings that are judged are taken at rest."""
    warm_up = max(count // 10, 1)
    readings, at_rest = {}, []
    with home.daemon() as daemon:
        for done in range(1, count + 1):
            with home.sandbox(IMAGE):
                pass
            if done % max(count // CHURN_READINGS, 1) == 0:
                readings[done] = resources(daemon)
            if done in (warm_up, count):
                time.sleep(REST_SECONDS)
                at_rest.append(resources(daemon))
    early, late = at_rest[0], at_rest[-1]

    print(f"\nThe daemon at rest, after creating and deleting\n\n| | {warm_up} | {count} |")
    print("|---|---|---|")
    for name in early:
        print(f"| {name} | {early[name]:.4g} | {late[name]:.4g} |")
    print()
    for name, at_most in [("memory in MiB", 1), ("descriptors", 0), ("threads", 0)]:
        report.judge(f"Growth of its {name}", late[name] - early[name], at_most)
    series = {name: [reading[name] for reading in readings.values()] for name in early}
    report.panels.append(Lines("The daemon", "Sandboxes deleted", "", list(readings), series))


def parse() -> tuple[Options, argparse.Namespace]:
    parser = option_parser(__doc__)
    parser.epilog = (
        "The first four parts each fill a host, virtio-blk with some 600 MiB a guest. "
        "Nothing is timed, so --rounds has no effect."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sandboxes", type=positive, default=20, help="on a full host")
    parser.add_argument("--idle-seconds", type=positive, default=65, help="to count wake-ups for")
    parser.add_argument("--churn", type=positive, default=500, help="sandboxes to make and delete")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an SVG; JSON goes beside it")
    return options_from(parser)


def main() -> None:
    options, given = parse()
    report = Report()
    with scratch() as folder:
        home = Home(options.lamina, folder / "home", folder / "store")
        print(home.ask("doctor"), flush=True)
        home.add_images(options.layer, IMAGES)
        share(home, options, given, report)
        if "guest" in given.parts:
            look_at_one_guest(home, report)
        if "churn" in given.parts:
            churn(home, given.churn, report)
    if given.plot:
        save(given.plot, report.panels, report.figures)


if __name__ == "__main__":
    main()
