"""A real registry on loopback, and a way to push images to it."""

import gzip
import hashlib
import http.client
import io
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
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
    """Serves one image of one layer, and yields its name."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with running(port):
        yield push(port, REPOSITORY, [layer])


@contextmanager
def running(port: int) -> Iterator[None]:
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
                yield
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


def push(port: int, repository: str, layers: Sequence[Path]) -> str:
    """Pushes an image of these gzip layers, and returns its name."""
    diff_ids, descriptors = [], []
    for layer in layers:
        with gzip.open(layer) as plain, layer.open("rb") as compressed:
            diff_ids.append(digest(plain))
            descriptors.append(push_blob(port, repository, "layer.v1.tar+gzip", compressed))
    rootfs = {"type": "layers", "diff_ids": diff_ids}
    config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}
    encoded = io.BytesIO(json.dumps(config).encode())
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": push_blob(port, repository, "config.v1+json", encoded),
        "layers": descriptors,
    }
    body = io.BytesIO(json.dumps(manifest).encode())
    request(port, "PUT", f"/v2/{repository}/manifests/latest", body, f"{OCI}.manifest.v1+json")
    return f"{HOST}:{port}/{repository}:latest"


def push_blob(
    port: int, repository: str, kind: str, blob: io.BufferedIOBase
) -> dict[str, str | int]:
    name, size = digest(blob), blob.tell()
    blob.seek(0)
    upload = urlsplit(request(port, "POST", f"/v2/{repository}/blobs/uploads/"))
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
