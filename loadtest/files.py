#!/usr/bin/env python3
"""Times file workloads in a guest, beside virtio-blk, virtio-fs and microsandbox."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median, quantiles

from baselines import Disks, Qemu, Tree, find_virtiofsd
from home import Home
from layouts import marker
from measure import (
    Options,
    has,
    judge,
    judge_lead,
    option_parser,
    options_from,
    positive,
    run,
    scratch,
)
from msb import beside_microsandbox, kvm_works
from plot import Ratios, save
from turns import (
    COMMAND,
    FURTHER,
    ON_IMAGE,
    ON_SCRATCH,
    Boot,
    Guest,
    Plan,
    Results,
    on_lamina,
    take_turns,
)

PUBLISHED = ON_IMAGE + ON_SCRATCH
FIRST_READ = "read_all_py_stdlib"
LAYERS = 100


@dataclass(frozen=True)
class Table:
    """Seconds, by workload and then by contender. The others are measured against the first."""

    title: str
    rows: dict[str, dict[str, list[float]]]

    @property
    def contenders(self) -> list[str]:
        return list(next(iter(self.rows.values())))

    def leads(self, other: str) -> dict[str, float]:
        """How many times as long as the first contender `other` takes."""
        first = self.contenders[0]
        return {name: median(row[other]) / median(row[first]) for name, row in self.rows.items()}

    def mean_lead(self, other: str, workloads: Sequence[str]) -> float:
        return geometric_mean(self.leads(other)[name] for name in workloads)

    def has(self, workloads: Sequence[str]) -> bool:
        return set(workloads) <= set(self.rows)

    def show(self) -> None:
        if not self.rows:
            return
        first, *others = self.contenders
        heads = [*self.contenders, *(f"{other} against {first}" for other in others)]
        print(f"\n{self.title}: median ms, with the middle half\n")
        print(f"| | Rounds | {' | '.join(heads)} |\n|---|---|{'---|' * len(heads)}")
        for name, row in self.rows.items():
            cells = [*map(spread, row.values()), *(f"{self.leads(o)[name]:.2f}" for o in others)]
            print(f"| {name} | {len(row[first])} | {' | '.join(cells)} |")
        print(flush=True)

    def panel(self) -> Ratios:
        first, *others = self.contenders
        series = {other: list(self.leads(other).values()) for other in others}
        return Ratios(self.title, f"Time, against {first}", list(self.rows), series)


def spread(seconds: list[float]) -> str:
    if len(seconds) == 1:
        return f"{1000 * seconds[0]:.1f}"
    low, middle, high = (1000 * each for each in quantiles(seconds, method="inclusive"))
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def tabulate(results: Results, setting: str) -> tuple[Table, Table]:
    first = {name: {who: row[who].first for who in row} for name, row in results.items()}
    warm = {name: {who: row[who].warm for who in row} for name, row in results.items()}
    on_image = {name: row for name, row in first.items() if name not in ON_SCRATCH}
    timed = {name: row for name, row in warm.items() if all(row.values())}
    tables = Table(f"First rounds ({setting})", on_image), Table(f"Warm rounds ({setting})", timed)
    for table in tables:
        table.show()
    return tables


@contextmanager
def on_baseline(qemu: Qemu, lower: Disks | Tree) -> Iterator[Guest]:
    with qemu.boot(lower, COMMAND) as baseline:
        yield Guest(baseline.requests, baseline.answers)


def beside_baselines(options: Options, plan: Plan) -> Sequence[Table]:
    with scratch() as folder:
        home = Home(options.lamina, folder / "home", folder / "store")
        home.add_images(options.layer, {"reference": []})
        qemu = Qemu(home, "reference", folder)
        blob, tree = folder / "blob", folder / "tree"
        home.ask("convert", options.layer, blob)
        files = [home.folder / "cache", blob]
        contenders: dict[str, Boot] = {
            "Lamina": on_lamina(home, "reference", "--vmm=qemu"),
            "virtio-blk": partial(on_baseline, qemu, Disks([blob])),
        }
        if virtiofsd := find_virtiofsd():
            print(f"virtio-fs is served by {virtiofsd}.", flush=True)
            tree.mkdir()
            run(["tar", "-xf", options.layer, "-C", tree, "--anchored", "--exclude=./dev/*"])
            files.append(tree)
            contenders["virtio-fs"] = partial(on_baseline, qemu, Tree(tree, virtiofsd))
        else:
            print("Left out: no optimised virtiofsd is on PATH.")
        # Writing those files back would disturb the first rounds.
        run(["sync", "--file-system", folder])
        first, warm = tabulate(take_turns(plan, contenders, files), f"QEMU, {qemu.accelerator}")

    for other, target in [("virtio-blk", 2.5), ("virtio-fs", 5)]:
        if other in contenders and first.has([FIRST_READ]):
            lead = first.leads(other)[FIRST_READ]
            judge_lead(f"First read of the library, times as fast as {other}", lead, target)
        if other in contenders and first.has(ON_IMAGE):
            lead = first.mean_lead(other, ON_IMAGE)
            judge_lead("Geometric mean of the five first rounds, the same", lead, target)
    if warm.rows:
        lead, worst = min((lead, name) for name, lead in warm.leads("virtio-blk").items())
        judge(f"The worst warm time against virtio-blk, in {worst}", 1 / lead, at_most=1)
    if warm.has(PUBLISHED):
        for other in warm.contenders[1:]:
            lead = warm.mean_lead(other, PUBLISHED)
            print(f"Geometric mean of the 14, times as fast as {other}: {lead:.2f}")
    return first, warm


def with_many_layers(options: Options, plan: Plan) -> Sequence[Table]:
    deep = [marker(str(number)) for number in range(1, LAYERS)]
    merged = f"{LAYERS} layers, merged"
    with scratch() as folder:
        home = Home(options.lamina, folder / "home", folder / "store")
        home.add_images(options.layer, {"flat": [], "deep": deep})
        contenders = {
            "1 layer": on_lamina(home, "flat"),
            merged: on_lamina(home, "deep", "--rootfs=merged"),
            f"{LAYERS} layers, stacked": on_lamina(home, "deep", "--rootfs=stacked"),
        }
        plan = replace(plan, workloads=["missing_paths"])
        results = take_turns(plan, contenders, [home.folder / "cache"])["missing_paths"]
    row = {who: times.warm for who, times in results.items()}
    table = Table(f"1,000 lookups ({'KVM' if kvm_works() else 'emulated'})", {"missing_paths": row})
    table.show()
    judge(f"{merged}, against 1", table.leads(merged)["missing_paths"], at_most=1.1)
    return [table]


def beside_peer(options: Options, plan: Plan) -> Sequence[Table]:
    if not all([has("msb"), has("crosvm"), has("docker-registry")]):
        return []
    setting = "crosvm, KVM" if kvm_works() else "crosvm, KVM in an emulated machine"
    first, warm = tabulate(beside_microsandbox(options, plan), setting)
    if first.has(ON_IMAGE):
        lead = first.mean_lead("microsandbox", ON_IMAGE)
        print(f"Geometric mean of the five first rounds, times as fast as microsandbox: {lead:.2f}")
    if warm.has(PUBLISHED):
        lead = warm.mean_lead("microsandbox", PUBLISHED)
        judge_lead("Geometric mean of the 14, times as fast as microsandbox", lead, at_least=1)
    leads = [
        (lead, name)
        for it in (first, warm)
        if it.rows
        for name, lead in it.leads("microsandbox").items()
    ]
    for lead, worst in sorted(leads)[:1]:
        judge_lead(f"The worst workload, first or warm, which is {worst}", lead, at_least=1)
    return first, warm


PARTS = {"baselines": beside_baselines, "layers": with_many_layers, "microsandbox": beside_peer}


def parse() -> tuple[Options, argparse.Namespace]:
    parser = option_parser(__doc__)
    parser.set_defaults(rounds=100)
    parser.epilog = (
        "--rounds counts a workload's warm rounds over all of its boots (default: 100). "
        "tar_usr and c_build are long, and get fewer."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    names = PUBLISHED + FURTHER
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument(
        "--boots",
        type=positive,
        default=5,
        help="new guests for each workload, each of which gives one first round (default: 5)",
    )
    parser.add_argument(
        "--share",
        choices=["none", "scratch", "all"],
        default="none",
        help="the workloads that share a guest to save boots: those that use only scratch files, "
        "or all, with the guest's caches dropped before each first round (default: none)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an SVG; JSON goes beside it")
    return options_from(parser)


def main() -> None:
    options, given = parse()
    plan = Plan(given.workloads, options.rounds, given.boots, given.share)
    tables = [table for part in given.parts for table in PARTS[part](options, plan) if table.rows]
    if given.plot:
        save(given.plot, [table.panel() for table in tables], [asdict(table) for table in tables])


if __name__ == "__main__":
    main()
