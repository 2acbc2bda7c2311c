"""Writes OCI layouts of images that add small layers to one gzip base."""

import gzip
import io
import json
import random
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from measure import MIB, busybox
from registry import OCI, digest

SMALL_BYTES = 5_000_000


def marker(text: str) -> bytes:
    """A layer of one file in /usr/lib."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in ("usr", "usr/lib"):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(folder)
        file = tarfile.TarInfo("usr/lib/marker")
        file.size = len(text.encode())
        tar.addfile(file, io.BytesIO(text.encode()))
    return archive.getvalue()


def write_layout(folder: Path, base: Path, images: Mapping[str, Sequence[bytes]]) -> None:
    """`images` has, for each tag, the plain tars that go over the base."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def add(kind: str, data: bytes) -> dict[str, object]:
        name = digest(io.BytesIO(data))
        (folder / "blobs" / name.replace(":", "/")).write_bytes(data)
        return {"mediaType": f"{OCI}.{kind}", "digest": name, "size": len(data)}

    bottom = add("layer.v1.tar+gzip", base.read_bytes())
    with gzip.open(base) as plain:
        bottom_id = digest(plain)
    manifests = []
    for tag, tars in images.items():
        layers = [add("layer.v1.tar", tar) for tar in tars]
        rootfs = {"type": "layers", "diff_ids": [bottom_id, *(each["digest"] for each in layers)]}
        config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": add("config.v1+json", json.dumps(config).encode()),
            "layers": [bottom, *layers],
        }
        entry = add("manifest.v1+json", json.dumps(manifest).encode())
        manifests.append(entry | {"annotations": {"org.opencontainers.image.ref.name": tag}})
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def write_layer(path: Path, size: int) -> None:
    """busybox as `true`, and a file that brings the layer to `size`.

    That file repeats one block, so it takes little room in the tar and the store, but all its room
    in the blob and the pack.
    """
    files = {"bin/true": busybox().read_bytes(), "etc/passwd": b"root:x:0:0::/:/bin/sh\n"}
    pieces = -(-(size - len(files["bin/true"])) // MIB)

    def header(name: str, length: int) -> bytes:
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = length, 0o755
        return entry.tobuf()

    start = io.BytesIO()
    for name, data in files.items():
        start.write(header(name, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
    start.write(header("filler", pieces * MIB))
    with path.open("wb") as out:
        out.write(gzip.compress(start.getvalue(), compresslevel=1))
        out.writelines([gzip.compress(random.Random(1).randbytes(4096) * (MIB // 4096))] * pieces)
        out.write(gzip.compress(bytes(2 * tarfile.BLOCKSIZE)))
