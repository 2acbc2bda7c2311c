"""Small busybox images that share their lower layers."""

import io
import random
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import registry
from measure import busybox

DATA_BYTES = 1 << 20
RUNTIMES = 2


@dataclass(frozen=True)
class Image:
    name: str
    layers: Sequence[Path]


@dataclass(frozen=True)
class Publisher:
    folder: Path
    port: int

    def family(self, name: str, count: int) -> list[Image]:
        """Images of a common base, one of two runtimes, and a layer of their own.

        No layer is shared with a family of another name.
        """
        base = self._layer(f"{name}-base", with_busybox=True)
        runtimes = [self._layer(f"{name}-runtime-{n}") for n in range(min(count, RUNTIMES))]
        images = []
        for n in range(count):
            repository = f"{name}-{n + 1}"
            layers = [base, runtimes[n % RUNTIMES], self._layer(repository)]
            images.append(Image(registry.push(self.port, repository, layers), layers))
        return images

    def _layer(self, name: str, with_busybox: bool = False) -> Path:
        path = self.folder / f"{name}.tar.gz"
        with tarfile.open(path, "w:gz", compresslevel=1) as tar:
            add_file(tar, f"data/{name}", random.Random(name).randbytes(DATA_BYTES))
            if with_busybox:
                add_busybox(tar)
        return path


def add_file(tar: tarfile.TarFile, path: str, content: bytes, mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(path)
    entry.size, entry.mode = len(content), mode
    tar.addfile(entry, io.BytesIO(content))


def add_busybox(tar: tarfile.TarFile) -> None:
    program = busybox()
    add_file(tar, "bin/busybox", program.read_bytes(), 0o755)
    for applet in subprocess.check_output([program, "--list"], text=True).split():
        if applet != "busybox":
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
