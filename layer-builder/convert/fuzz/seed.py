#!/usr/bin/env python3
"""Fills corpus/ with small valid inputs for both targets. usage: seed.py LAMINA"""

import gzip
import io
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

BLOCK_SIZE = 4096
METADATA_BLOCK_FIELD = 1024 + 40
ACL = "user::rw-,user:app:r--:7,group::r--,mask::r--,other::---"

# The name, type, link target and PAX records of each entry.
ENTRIES: list[tuple[str, bytes, str, dict[str, str]]] = [
    ("d", tarfile.DIRTYPE, "", {"SCHILY.acl.default": ACL, "mtime": "-1.5"}),
    ("d/f", tarfile.REGTYPE, "", {"SCHILY.xattr.user.a": "1", "SCHILY.acl.access": ACL}),
    ("s", tarfile.SYMTYPE, "../d", {"LIBARCHIVE.xattr.security.%41": "eA"}),
    ("s/" + "n" * 120, tarfile.LNKTYPE, "/d/f", {}),
    ("d/.wh.f", tarfile.REGTYPE, "", {}),
    ("e/.wh.g", tarfile.REGTYPE, "", {}),
    ("e/.wh..wh..opq", tarfile.REGTYPE, "", {}),
    ("c", tarfile.CHRTYPE, "", {"uid": "70000"}),
]


def layers(scratch: Path) -> Iterator[bytes]:
    for form in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=form) as tar:
            for name, kind, target, records in ENTRIES:
                info = tarfile.TarInfo(name)
                info.type, info.linkname, info.pax_headers = kind, target, records
                info.size = int(name == "d/f")
                tar.addfile(info, io.BytesIO(b"x"))
        yield out.getvalue()
        yield gzip.compress(out.getvalue())

    with (scratch / "holes").open("wb") as holes:
        for region in range(6):
            holes.seek(region * 100_000)
            holes.write(b"x")
    forms = [["--format=pax", f"--sparse-version={v}"] for v in ("0.0", "0.1", "1.0")]
    for options in [*forms, ["--format=gnu"]]:
        pack = ["tar", "-cS", "-b1", "--hole-detection=raw", *options, "holes"]
        yield subprocess.check_output(pack, cwd=scratch)


def main(lamina: str) -> None:
    corpus = Path(__file__).parent / "corpus"
    for target in ("layer", "erofs"):
        (corpus / target).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for index, layer in enumerate(layers(Path(scratch))):
            seed, converted = corpus / "layer" / f"seed-{index}", Path(scratch, "blob")
            seed.write_bytes(layer)
            subprocess.run([lamina, "convert", seed, converted], check=True)
            blob = converted.read_bytes()
            (start,) = struct.unpack_from("<I", blob, METADATA_BLOCK_FIELD)
            without_data = blob[:BLOCK_SIZE] + blob[start * BLOCK_SIZE :]
            (corpus / "erofs" / seed.name).write_bytes(without_data)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
