"""Fills a host with guests of two images that each read all of their common base."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from baselines import Disks, Qemu
from footprint import cached, field, files_in, mappings, memory, memory_files, processes_under
from home import Home, Sandbox
from layouts import marker

IMAGES = {"left": [marker("left")], "right": [marker("right")]}
# Given /dev/null, tar would not read the files.
READ_ALL = "tar -cf /dev/zero --one-file-system --warning=none -C / .; cat /proc/meminfo"
BLOB_NAME = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Reading:
    """Bytes of the host's memory."""

    # Three places where the images can be.
    in_cache_files: int
    in_lazy_files: int
    in_guests: int
    total: int

    @property
    def images(self) -> int:
        return self.in_cache_files + self.in_lazy_files + self.in_guests


@dataclass(frozen=True)
class FullHost:
    # One after each guest.
    readings: list[Reading]
    ours: dict[int, str]
    vmms: list[int]
    lazy_guests: int


def page_cache(meminfo: str) -> int:
    return field(meminfo, "Buffers") + field(meminfo, "Cached") - field(meminfo, "Shmem")


def measure(files: list[Path], vmms: list[int], others: list[int], in_guests: int) -> Reading:
    """A lazy file is mounted nowhere, so only its mapped pages can be counted."""
    disk = files[0].stat().st_dev
    packs = [each for pid in vmms for each in mappings(pid) if BLOB_NAME.search(each.path)]
    in_files = cached(files)
    mapped = sum(each.pss - each.anonymous for each in packs if each.device == disk)
    in_lazy_files = sum(each.pss - each.anonymous for each in packs if each.device != disk)
    copied_on_write = sum(each.anonymous for each in packs)
    processes = sum(map(memory, vmms + others)) + memory_files(vmms + others)
    total = processes + max(in_files - mapped, 0)
    return Reading(in_files, in_lazy_files, in_guests + copied_on_write, total)


def base_size(home: Home) -> int:
    return max(int(blob["size_bytes"]) for blob in json.loads(home.ask("cache", "ls", "--json")))


@contextmanager
def full_of_sandboxes(home: Home, count: int, burst: bool) -> Iterator[FullHost]:
    """Each guest starts when the last has read all, or in a burst before the image has arrived.

    The store stands for one on another machine, so its files' pages are not counted.
    """
    with ExitStack() as held:
        no_fill = {"LAMINA_HOST_CACHE__FILL_RATE": "0B"} if burst else {}
        daemon = held.enter_context(home.daemon(**no_fill))
        images = list(islice(cycle(IMAGES), count))

        def start(image: str) -> Sandbox:
            return held.enter_context(home.sandbox(image, "--vmm=qemu"))

        sandboxes = [start(image) for image in images] if burst else []
        readings, in_guests = [], 0
        for number, image in enumerate(images):
            if not burst:
                sandboxes.append(start(image))
            in_guests += page_cache(home.shell(sandboxes[number], READ_ALL))
            vmms = [sandbox.vmm_pid for sandbox in sandboxes]
            ours = {daemon: "daemon"} | {
                pid: "supervisors" if "supervisor" in program else "fault server"
                for pid, program in processes_under(home.folder).items()
            }
            readings.append(measure(files_in(home.folder / "cache"), vmms, list(ours), in_guests))
        yield FullHost(readings, ours, vmms, sum(sandbox.lazy for sandbox in sandboxes))


def fill_with_disks(home: Home, qemu: Qemu, base: Path, folder: Path, count: int) -> list[Reading]:
    """All guests share the base's one file, and have no supervisors."""
    home.ask("convert", base, folder / "base")
    for name, [tar] in IMAGES.items():
        (folder / "tar").write_bytes(tar)
        home.ask("convert", folder / "tar", folder / name)
    files = [folder / name for name in ["base", *IMAGES]]
    command = ["sh", "-ec", f"{READ_ALL}; echo; sleep infinity"]
    with ExitStack() as held:
        readings, vmms, in_guests = [], [], 0
        for name in islice(cycle(IMAGES), count):
            guest = held.enter_context(qemu.boot(Disks([folder / name, files[0]]), command))
            vmms.append(guest.pid)
            in_guests += page_cache(guest.paragraph())
            readings.append(measure(files, vmms, [], in_guests))
    return readings
