"""What the benchmarks share: their options, timing a program, and tables of ratios."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20


@dataclass(frozen=True)
class Options:
    lamina: str
    layer: Path
    rounds: int


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float
    # Linux starts a child's peak at its parent's size, so this is never below this script's own.
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    samples: list[Sample]

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)

    @property
    def peak_mib(self) -> float:
        return max(sample.peak_bytes for sample in self.samples) / MIB

    def row(self) -> str:
        times = [sample.seconds for sample in self.samples]
        cpu = statistics.median(sample.cpu_seconds for sample in self.samples)
        spread = f"{min(times):.2f} to {max(times):.2f} s"
        return f"{self.seconds:.2f} s | {spread} | {cpu:.2f} s | {self.peak_mib:.0f} MiB"


# Makes one measurement, with its files in the empty folder that it is given.
Contender = Callable[[Path], Sample]


def parse_options(description: str | None) -> Options:
    return options_from(option_parser(description))[0]


def option_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of `Options`, for a benchmark to add its own to."""
    parser = argparse.ArgumentParser(description=description)
    layer = os.environ.get("LAMINA_REFERENCE_LAYER")
    parser.add_argument("--lamina", default="lamina", help="a release build (default: from PATH)")
    parser.add_argument(
        "--layer",
        default=layer,
        required=not layer,
        help="a gzip layer (default: $LAMINA_REFERENCE_LAYER)",
    )
    parser.add_argument("--rounds", type=int, default=7)
    return parser


def options_from(parser: argparse.ArgumentParser) -> tuple[Options, argparse.Namespace]:
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not shutil.which(given.lamina):
        parser.error(f"cannot find {given.lamina}")
    return Options(given.lamina, Path(given.layer), given.rounds), given


def positive(text: str) -> int:
    """The type of a flag that counts."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def without_settings(*prefixes: str) -> dict[str, str]:
    """The environment, less the user's own servers, stores and settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "LAMINA_KERNEL" or not name.startswith(("LAMINA_", "MSB_", *prefixes))
    }


def busybox() -> Path:
    return Path(shutil.which("busybox") or sys.exit("this needs a static busybox"))


def has(program: str) -> bool:
    """Whether a peer is on PATH. A missing one is reported."""
    found = shutil.which(program) is not None
    if not found:
        print(f"Left out: {program} is not on PATH.")
    return found


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on a disk, which /tmp may not be."""
    parent = os.environ.get("TMPDIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="lamina-", dir=parent) as folder:
        yield Path(folder)


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Sample:
    """Times a program that must succeed."""
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode != 0:
            errors.seek(0)
            sys.exit(f"{command[0]} failed: {errors.read().decode(errors='replace')}")
    return Sample(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def compare(title: str, contenders: Mapping[str, Contender], rounds: int) -> dict[str, Result]:
    """Prints a table. After a warm-up the contenders take turns, so noise falls on all alike."""
    results = {name: Result([]) for name in contenders}
    for round_number in range(1 + rounds):
        for name, contender in contenders.items():
            with scratch() as folder:
                sample = contender(folder)
            if round_number > 0:
                results[name].samples.append(sample)

    print(f"\n{title} ({len(os.sched_getaffinity(0))} cores, {rounds} rounds)\n")
    print("| | Median | Spread | CPU | Peak memory |\n|---|---|---|---|---|")
    for name, result in results.items():
        print(f"| {name} | {result.row()} |")
    print(flush=True)
    return results


def judge(what: str, value: float, at_most: float) -> None:
    verdict = "met" if value <= at_most else "MISSED"
    print(f"{what}: {value:.2f} (target: at most {at_most:g}, {verdict})", flush=True)


def judge_lead(what: str, value: float, at_least: float) -> None:
    verdict = "met" if value >= at_least else "MISSED"
    print(f"{what}: {value:.2f} (target: at least {at_least:g}, {verdict})", flush=True)
