"""A real registry on loopback that serves one image of one layer."""

import gzip
import hashlib
import http.client
import io
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from measure import MIB, scratch

OCI = "application/vnd.oci.image"
HOST = "127.0.0.1"
REPOSITORY = "reference"
START_SECONDS = 30


@contextmanager
def serving(layer: Path) -> Iterator[str]:
    """Yields the image's name."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with scratch() as folder:
        config = {
            "version": 0.1,
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "http": {"addr": f"{HOST}:{port}"},
        }
        (folder / "config.yml").write_text(json.dumps(config))
        with subprocess.Popen(["docker-registry", "serve", folder / "config.yml"]) as server:
            try:
                wait_for(port)
                push(port, layer)
                yield f"{HOST}:{port}/{REPOSITORY}:latest"
            finally:
                server.terminate()


def wait_for(port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.05)
    sys.exit("docker-registry did not start")


def push(port: int, layer: Path) -> None:
    with gzip.open(layer) as plain:
        rootfs = {"type": "layers", "diff_ids": [digest(plain)]}
    config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}
    with layer.open("rb") as compressed:
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": push_blob(port, "config.v1+json", io.BytesIO(json.dumps(config).encode())),
            "layers": [push_blob(port, "layer.v1.tar+gzip", compressed)],
        }
    body = io.BytesIO(json.dumps(manifest).encode())
    request(port, "PUT", f"/v2/{REPOSITORY}/manifests/latest", body, f"{OCI}.manifest.v1+json")


def push_blob(port: int, kind: str, blob: io.BufferedIOBase) -> dict[str, str | int]:
    name, size = digest(blob), blob.tell()
    blob.seek(0)
    upload = urlsplit(request(port, "POST", f"/v2/{REPOSITORY}/blobs/uploads/"))
    request(port, "PUT", f"{upload.path}?{upload.query}&digest={name}", blob)
    return {"mediaType": f"{OCI}.{kind}", "digest": name, "size": size}


def request(
    port: int,
    method: str,
    path: str,
    body: io.BufferedIOBase | None = None,
    media_type: str = "application/octet-stream",
) -> str:
    """Returns the response's Location."""
    with closing(http.client.HTTPConnection(HOST, port, timeout=600, blocksize=MIB)) as connection:
        connection.request(method, path, body, {"Content-Type": media_type})
        response = connection.getresponse()
        if response.status >= 300:
            sys.exit(f"{method} {path}: {response.status} {response.read()!r}")
        return response.getheader("Location", "")


def digest(stream: io.BufferedIOBase) -> str:
    hasher = hashlib.sha256()
    while piece := stream.read(MIB):
        hasher.update(piece)
    return f"sha256:{hasher.hexdigest()}"
