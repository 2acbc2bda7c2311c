#!/usr/bin/env python3
"""Times `lamina convert` beside its peers, and shows how it grows with bytes and with entries."""

import gzip
import random
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path

from measure import MIB, Contender, Options, compare, has, judge, parse_options, run, scratch

# What containerd converts a layer with.
MKFS = ["mkfs.erofs", "--quiet", "--tar=f", "--gzip", "--aufs", "-Enoinline_data", "--sort=none"]
FILE_MIB = 250
GROWTH = 4


def lamina(options: Options, layer: Path) -> Contender:
    return lambda folder: run([options.lamina, "convert", layer, folder / "out"])


def mkfs_reads_gzip() -> bool:
    usage = subprocess.run(["mkfs.erofs", "--help"], capture_output=True, text=True, check=False)
    able = "--sort" in usage.stdout + usage.stderr
    if not able:
        print("Left out: mkfs.erofs is older than 1.8.")
    return able


def beside_peers(options: Options) -> None:
    contenders = {"lamina convert": lamina(options, options.layer)}
    if has("mkfs.erofs") and mkfs_reads_gzip():
        contenders["mkfs.erofs"] = lambda folder: run([*MKFS, folder / "out", options.layer])
    if has("igzip"):
        contenders["igzip -dc"] = lambda _: run(["igzip", "-dc", options.layer])

    results = compare(f"Converting {options.layer.name}", contenders, options.rounds)
    ours = results["lamina convert"]
    if peer := results.get("mkfs.erofs"):
        judge("Time, against mkfs.erofs", ours.seconds / peer.seconds, at_most=0.6)
    if floor := results.get("igzip -dc"):
        print(f"Time, against inflating alone: {ours.seconds / floor.seconds:.2f}")
    judge("Peak memory in MiB", ours.peak_mib, at_most=64)


def header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.USTAR_FORMAT)


def write_large_files(path: Path, mebibytes: int) -> None:
    """Three quarters of each MiB is zeros, so that the blob needs little disk."""
    piece = gzip.compress((random.Random(1).randbytes(16 << 10) * 16).ljust(MIB, b"\0"))
    with path.open("wb") as out:
        for number in range(mebibytes // FILE_MIB):
            out.write(gzip.compress(header(f"file-{number}", FILE_MIB * MIB)))
            out.writelines([piece] * FILE_MIB)


def write_many_entries(path: Path, count: int) -> None:
    """One file in ten has data, so that the blob needs little disk."""
    with gzip.open(path, "wb", compresslevel=1) as out:
        for number in range(count):
            size = 512 if number % 10 == 0 else 0
            name = f"node_modules/package-{number // 50}/lib/source-file-{number}.js"
            out.write(header(name, size) + b"x" * size)


def growth(
    options: Options, write: Callable[[Path, int], None], size: int, unit: str, max_mib: int
) -> None:
    with scratch() as folder:
        contenders = {}
        for amount in (size // GROWTH, size):
            write(folder / str(amount), amount)
            contenders[f"{amount:,} {unit}"] = lamina(options, folder / str(amount))
        small, large = compare(f"Growth with {unit}", contenders, min(options.rounds, 3)).values()
    judge("Time for each, against the small layer", large.seconds / small.seconds / GROWTH, 1.25)
    judge("Peak memory in MiB", large.peak_mib, at_most=max_mib)


def main() -> None:
    options = parse_options(__doc__)
    beside_peers(options)
    growth(options, write_large_files, 5000, "MiB of large files", max_mib=64)
    growth(options, write_many_entries, 1_000_000, "entries", max_mib=400)


if __name__ == "__main__":
    main()
