"""A real S3 server on loopback, SeaweedFS, with one bucket that anyone may use."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlencode
from xml.etree import ElementTree

from measure import scratch

HOST = "127.0.0.1"
BUCKET = "lamina"
START_SECONDS = 120
PORTS = 8
KEYS = [{"accessKey": "test", "secretKey": "testtest"}]
USERS = [
    {"name": "lamina", "credentials": KEYS, "actions": ["Admin"]},
    {"name": "anonymous", "actions": ["Admin"]},
]


@dataclass(frozen=True)
class Bucket:
    port: int

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(method, f"/{BUCKET}{path}", body)
            response = connection.getresponse()
            if response.status >= 300:
                raise ConnectionError(f"{method} {path}: {response.status}")
            return response.read()

    def sizes(self, prefix: str = "") -> dict[str, int]:
        sizes: dict[str, int] = {}
        query = {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.request("GET", f"?{urlencode(query)}"))
            for entry in page.iterfind("{*}Contents"):
                sizes[entry.findtext("{*}Key", "")] = int(entry.findtext("{*}Size", ""))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return sizes
            query["continuation-token"] = token

    def remove(self, prefix: str) -> None:
        for key in self.sizes(prefix):
            self.request("DELETE", f"/{key}")


@contextmanager
def bucket(ports: Sequence[int] = ()) -> Iterator[Bucket]:
    """The server takes `PORTS` ports: those given, or any that are free."""
    if not ports:
        with ExitStack() as held:
            probes = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(PORTS)]
            ports = [probe.getsockname()[1] for probe in probes]
    parts = ["s3", "master", "volume", "filer"]
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    command = ["weed", "server", "-s3", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"]
    command += [f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-master.raftHashicorp", "-volume.minFreeSpace=0"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    command += ["-s3.config=users.json"]
    # With more volumes it would stall after its start.
    env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with scratch() as folder:
        (folder / "users.json").write_text(json.dumps({"identities": USERS}))
        # It would leave its logs in the common temporary folder.
        env["TMPDIR"] = str(folder)
        server = subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            made = Bucket(ports[0])
            insist(made, "")
            insist(made, "/ready", bytes(4096))
            made.remove("ready")
            yield made
        finally:
            server.kill()
            server.wait()


def insist(target: Bucket, path: str, body: bytes | None = None) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            target.request("PUT", path, body)
            return
        time.sleep(0.2)
    sys.exit("SeaweedFS did not start")
