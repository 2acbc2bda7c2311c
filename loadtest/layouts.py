"""Writes OCI layouts of images that add small layers to one gzip base."""

import gzip
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from registry import OCI, digest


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
