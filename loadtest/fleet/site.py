"""What a fleet stands on, whoever starts its services: a store, a registry, certificates."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import registry
import s3
from measure import scratch

from . import certificates, leftovers, ports
from .client import Credentials
from .images import Publisher
from .waiting import PATIENCE_SECONDS

# The caller's own, which would lead a service or the CLI to another fleet.
FOREIGN = ("AWS_", "LAMINA_CONTEXT", "LAMINA_STORE", "LAMINA_TENANT", "LAMINA_TOKEN_FILE")


@dataclass(frozen=True)
class Site:
    folder: Path
    binaries: Path
    kernel: str
    bucket: s3.Bucket
    images: Publisher

    @property
    def etc(self) -> Path:
        return self.folder / "etc"

    @property
    def admin(self) -> Credentials:
        return Credentials(self.etc / "ca.pem", self.etc / "admin.pem", self.etc / "admin.key")

    def service_variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://{s3.HOST}:{self.bucket.port}",
            "AWS_ACCESS_KEY_ID": s3.KEYS[0]["accessKey"],
            "AWS_SECRET_ACCESS_KEY": s3.KEYS[0]["secretKey"],
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            leftovers.MARK: str(self.folder),
        }

    def client_variables(self, server: str) -> dict[str, str]:
        return {
            "LAMINA_SERVER": server,
            "LAMINA_CA_FILE": str(self.admin.ca_file),
            "LAMINA_CERT_FILE": str(self.admin.cert_file),
            "LAMINA_KEY_FILE": str(self.admin.key_file),
        }

    def inherited_variables(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        return kept | {"DOCKER_CONFIG": str(self.etc), "XDG_CONFIG_HOME": str(self.etc)}

    def lamina(self, server: str, *words: str) -> str:
        """The output of a command of the CLI, which must succeed."""
        env = self.inherited_variables() | self.client_variables(server)
        return output_of([self.binaries / "lamina", *words], env)


def output_of(
    command: Sequence[str | Path], env: dict[str, str] | None = None, cwd: Path | None = None
) -> str:
    done = subprocess.run(
        command,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    if done.returncode != 0:
        words = " ".join(map(str, command))
        raise RuntimeError(f"`{words}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def prepared(binaries: Path) -> Iterator[Site]:
    """At the end, every process that descends from a service is killed, and every file removed."""
    kernel = subprocess.check_output([binaries / "lamina", "setup"], text=True).strip()
    registry_port = ports.reserve()
    with (
        scratch() as folder,
        registry.running(registry_port),
        s3.bucket([ports.reserve() for _ in range(s3.PORTS)]) as bucket,
    ):
        for part in ("etc", "layers", "logs"):
            (folder / part).mkdir()
        site = Site(folder, binaries, kernel, bucket, Publisher(folder / "layers", registry_port))
        certificates.issue(site.etc)
        try:
            yield site
        finally:
            leftovers.kill(folder)
