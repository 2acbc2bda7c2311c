"""The file workloads. This runs in a guest, whose image has Python and gcc.

It reads a workload's name from each line of its input, runs one round, and prints the seconds.
A workload yields its rounds, and what it does between them is not timed.
"""

import mmap
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat

KIB = 1 << 10
MIB = 1 << 20
LIBRARY = os.path.dirname(os.__file__)
SCRATCH = "/tmp/workload"
READY = "ready"
DROP_CACHES = "drop_caches"
C_FILES = 3
C_SOURCE = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
int NAME(int count, char **words) {
    struct stat found;
    while (count--)
        if (!stat(words[count], &found)) printf("%zu\\n", strlen(words[count]));
    return EXIT_SUCCESS;
}
"""

Rounds = Iterator[Callable[[], object]]


def walk(top: str) -> Iterator[os.DirEntry[str]]:
    folders = [top]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry


def library_files(suffix: str) -> list[str]:
    """Sorted, since each file system lists a folder in its own order."""
    files = (entry.path for entry in walk(LIBRARY) if entry.is_file(follow_symlinks=False))
    return sorted(path for path in files if path.endswith(suffix))


def scratch_files(number: int, prefix: str = "file") -> list[str]:
    return [f"{SCRATCH}/{prefix}-{each}" for each in range(number)]


def stat_all(top: str) -> None:
    for entry in walk(top):
        os.lstat(entry.path)


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_all(paths: list[str]) -> None:
    for path in paths:
        read(path)


def write_all(paths: list[str], data: bytes) -> None:
    for path in paths:
        with open(path, "wb") as file:
            file.write(data)


def delete_all(paths: list[str]) -> None:
    for path in paths:
        os.unlink(path)


def create_and_delete(paths: list[str], data: bytes) -> None:
    write_all(paths, data)
    delete_all(paths)


def write_16m(path: str, piece: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.writelines([piece] * 16)
        os.fsync(file.fileno())
    os.unlink(path)


def metadata_scan_stdlib() -> Rounds:
    return repeat(partial(stat_all, LIBRARY))


def read_all_py_stdlib() -> Rounds:
    return repeat(lambda: read_all(library_files(".py")))


def random_read_stdlib() -> Rounds:
    files = library_files("")
    for seed in count():
        yield partial(read_all, random.Random(seed).sample(files, 200))


def concurrent_read_4t() -> Rounds:
    files = library_files(".py")

    def one_round() -> None:
        threads = [threading.Thread(target=read_all, args=(files[n::4],)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return repeat(one_round)


def mixed_read_write() -> Rounds:
    sources = library_files(".py")[:500]
    copies = scratch_files(len(sources))

    def one_round() -> None:
        for source, copy in zip(sources, copies, strict=True):
            write_all([copy], read(source)[: 4 * KIB])
        delete_all(copies)

    return repeat(one_round)


def deep_tree_traverse() -> Rounds:
    level = [SCRATCH]
    for _ in range(3):
        level = [f"{parent}/folder-{number}" for parent in level for number in range(8)]
        for folder in level:
            os.mkdir(folder)
            write_all([f"{folder}/file-{number}" for number in range(5)], bytes(512))
    return repeat(partial(stat_all, SCRATCH))


def small_file_create_1k() -> Rounds:
    return repeat(partial(create_and_delete, scratch_files(1000), b"x" * 4 * KIB))


def mid_file_create_100() -> Rounds:
    return repeat(partial(create_and_delete, scratch_files(100), b"x" * 64 * KIB))


def seq_write_fsync_16m() -> Rounds:
    return repeat(partial(write_16m, f"{SCRATCH}/large", b"x" * MIB))


def shm_write_fsync_16m() -> Rounds:
    return repeat(partial(write_16m, "/dev/shm/large", b"x" * MIB))


def seq_read_16m() -> Rounds:
    write_all([f"{SCRATCH}/large"], b"x" * 16 * MIB)

    def one_round() -> None:
        with open(f"{SCRATCH}/large", "rb", buffering=0) as file:
            while file.read(MIB):
                pass

    return repeat(one_round)


def mmap_read_16m() -> Rounds:
    write_all([f"{SCRATCH}/large"], b"x" * 16 * MIB)

    def one_round() -> None:
        with (
            open(f"{SCRATCH}/large", "rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped,
        ):
            while mapped.read(MIB):
                pass

    return repeat(one_round)


def file_delete_1k() -> Rounds:
    files = scratch_files(1000)
    while True:
        write_all(files, b"x" * 4 * KIB)
        yield partial(delete_all, files)


def rename_1k() -> Rounds:
    names = list(zip(scratch_files(1000), scratch_files(1000, "renamed"), strict=True))
    write_all([old for old, _ in names], b"x" * 4 * KIB)

    def one_round() -> None:
        for old, new in names:
            os.rename(old, new)

    while True:
        yield one_round
        names = [(new, old) for old, new in names]


def random_4k_reads() -> Rounds:
    """2,000 reads of the compiler proper, the image's largest file."""
    path = subprocess.check_output(["gcc", "-print-prog-name=cc1"], text=True).strip()
    with open(path, "rb") as file:
        blocks = range(0, os.path.getsize(path), 4 * KIB)
        offsets = random.Random(1).sample(blocks, 2000)

        def one_round() -> None:
            for offset in offsets:
                os.pread(file.fileno(), 4 * KIB, offset)

        yield from repeat(one_round)


def tar_usr() -> Rounds:
    # Given /dev/null, tar would not read the files.
    return repeat(partial(subprocess.check_call, ["tar", "-cf", "/dev/zero", "-C", "/", "usr"]))


def c_build() -> Rounds:
    """Compiles and links a small program, with all of its files in the root's upper."""
    folder = "/usr/src/build"
    os.makedirs(folder, exist_ok=True)
    names = ["main", *(f"part{number}" for number in range(1, C_FILES))]
    for name in names:
        write_all([f"{folder}/{name}.c"], C_SOURCE.replace("NAME", name).encode())
    command = ["gcc", "-O1", "-save-temps", "-o", "program", *(f"{name}.c" for name in names)]
    return repeat(partial(subprocess.check_call, command, cwd=folder))


def missing_paths() -> Rounds:
    """1,000 lookups in /usr/lib. No name comes twice, since the kernel remembers a miss."""

    def look_up(paths: list[str]) -> None:
        for path in paths:
            os.access(path, os.F_OK)

    for number in count():
        yield partial(look_up, [f"/usr/lib/lib{each}.so.{number}" for each in range(1000)])


ON_IMAGE = [
    metadata_scan_stdlib,
    read_all_py_stdlib,
    random_read_stdlib,
    concurrent_read_4t,
    mixed_read_write,
]
ON_SCRATCH = [
    deep_tree_traverse,
    small_file_create_1k,
    mid_file_create_100,
    seq_write_fsync_16m,
    shm_write_fsync_16m,
    seq_read_16m,
    mmap_read_16m,
    file_delete_1k,
    rename_1k,
]
FURTHER = [random_4k_reads, tar_usr, c_build]
WORKLOADS = {each.__name__: each for each in [*ON_IMAGE, *ON_SCRATCH, *FURTHER, missing_paths]}


def empty_scratch() -> None:
    for entry in reversed(list(walk(SCRATCH))):
        (os.rmdir if entry.is_dir() else os.unlink)(entry.path)


def drop_caches() -> None:
    write_all(["/proc/sys/vm/drop_caches"], b"3")


def main() -> None:
    os.mkdir(SCRATCH)
    print(READY, flush=True)
    current = ""
    rounds: Rounds = iter([])
    while name := sys.stdin.readline().strip():
        if name != current:
            empty_scratch()
            current = name
            rounds = repeat(drop_caches) if name == DROP_CACHES else WORKLOADS[name]()
        one_round = next(rounds)
        start = time.perf_counter()
        one_round()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
