"""Writes the current folder to stdout with Python's tarfile, in the format named."""

import sys
import tarfile

FORMATS = {
    "USTAR": tarfile.USTAR_FORMAT,
    "GNU": tarfile.GNU_FORMAT,
    "PAX": tarfile.PAX_FORMAT,
}

with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=FORMATS[sys.argv[1]]) as tar:
    tar.add(".")
