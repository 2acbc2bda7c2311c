#!/usr/bin/env python3
"""Measures on-demand loading and deduplication, with S3 behind a link of 20 ms and 25 MB/s."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from measure import (
    Options,
    Sample,
    compare,
    has,
    judge,
    parse_options,
    run,
    scratch,
    without_settings,
)
from registry import serving
from s3 import BUCKET, HOST, Bucket, bucket
from slow_link import Link, slow_link

DELAY_SECONDS = 0.020
BYTES_PER_SECOND = 25e6
EXTRA_PACKAGE = "jq"
START = ["python3", "-c", "import json, ssl"]
READ_ALL = ["sh", "-c", "find /etc /usr /var -type f -exec cat {} + >/dev/null"]


@dataclass(frozen=True)
class Bench:
    lamina: str
    store: Bucket
    link: Link

    def env(self, home: Path, port: int) -> dict[str, str]:
        return without_settings("AWS_") | {
            "LAMINA_HOME": str(home),
            "LAMINA_STORE": f"s3://{BUCKET}",
            # An empty host has no template, and would make one during the next round.
            "LAMINA_HOST_DEFAULTS__BOOT": "cold",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "testtest",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def publish(self, layer: Path) -> str:
        """Converts an image of one layer, as a builder beside the store would. Returns its name."""
        with serving(layer) as image, scratch() as home:
            run([self.lamina, "image", "pull", image], self.env(home, self.store.port))
        return image

    def on_host(self, home: Path, *words: str, **variables: str) -> Sample:
        """Runs a command behind the link, whose counts start from zero."""
        self.link.requests = self.link.received = 0
        sample = run([self.lamina, *words], self.env(home, self.link.port) | variables)
        self.link.wait_until_unused()
        return sample

    def ask(self, home: Path, *words: str) -> str:
        env = self.env(home, self.store.port)
        return subprocess.check_output([self.lamina, *words], env=env, text=True)

    def fetch(self, home: Path, image: str) -> None:
        self.on_host(home, "image", "pull", "--pull=never", image)

    def boot(self, home: Path, mode: str, image: str, command: list[str], **env: str) -> Sample:
        return self.on_host(home, "run", f"--fetch={mode}", image, "--", *command, **env)

    def unrecorded(self, home: Path, image: str, command: list[str], **env: str) -> Sample:
        self.store.remove("v1/default/starts/")
        return self.boot(home, "lazy", image, command, **env)

    def stored(self) -> int:
        return sum(self.store.sizes().values())


def rebuilt_layer(reference: Path) -> Path:
    """The reference layer, built again from nothing with one more package."""
    if given := os.environ.get("LAMINA_REBUILT_LAYER"):
        return Path(given)
    layer = reference.with_name(f"{EXTRA_PACKAGE}-{reference.name}")
    if not layer.exists():
        script = Path(__file__).parent.parent / "scripts/reference-layer"
        subprocess.run([script, layer, EXTRA_PACKAGE], check=True)
    return layer


def count_bytes(bench: Bench, options: Options, image: str, warm: Path) -> None:
    stored = bench.stored()
    print(f"The store holds {stored / 1e6:.1f} MB.")
    judge("Stored, against the gzip layer", stored / options.layer.stat().st_size, at_most=1.1)

    bench.fetch(warm, image)
    size = sum(blob["size_bytes"] for blob in json.loads(bench.ask(warm, "cache", "ls", "--json")))
    print(f"A cold host makes {bench.link.requests} requests for {size / 1e6:.1f} MB of blobs.")
    judge("Requests per GB", bench.link.requests / (size / 1e9), at_most=2000)

    with scratch() as home:
        # With no background fill, all that crosses the link is on behalf of the guest.
        bench.unrecorded(home, image, START, LAMINA_HOST_CACHE__FILL_RATE="0B")
    judge("Waited for by a first start, in %", 100 * bench.link.received / stored, at_most=6)

    rebuilt = bench.publish(rebuilt_layer(options.layer))
    judge("Added to the store by a rebuild, in %", 100 * (bench.stored() / stored - 1), at_most=10)
    bench.fetch(warm, rebuilt)
    judge("Fetched for a rebuild, in %", 100 * bench.link.received / stored, at_most=10)


def time_starts(bench: Bench, image: str, warm: Path, rounds: int) -> None:
    results = compare(
        "Starting Python",
        {
            "warm host": lambda _: bench.boot(warm, "auto", image, START),
            "eager": lambda home: bench.boot(home, "eager", image, START),
            "lazy": lambda home: bench.unrecorded(home, image, START),
            # The one before has just recorded the start.
            "lazy, recorded": lambda home: bench.boot(home, "lazy", image, START),
        },
        rounds,
    )
    times = {name: result.seconds for name, result in results.items()}
    judge("Lazy, against eager", times["lazy"] / times["eager"], at_most=0.5)
    judge("Recorded, against warm", times["lazy, recorded"] / times["warm host"], at_most=1.3)


def time_full_reads(bench: Bench, image: str, rounds: int) -> None:
    results = compare(
        "Reading every file",
        {
            "eager": lambda home: bench.boot(home, "eager", image, READ_ALL),
            "lazy": lambda home: bench.unrecorded(home, image, READ_ALL),
        },
        rounds,
    )
    judge("Lazy, against eager", results["lazy"].seconds / results["eager"].seconds, at_most=1.2)
    print(f"The last lazy host made {bench.link.requests} requests.")


def main() -> None:
    options = parse_options(__doc__)
    if not all(map(has, ["docker-registry", "weed"])):
        sys.exit(1)
    with (
        bucket() as store,
        slow_link(store.port, DELAY_SECONDS, BYTES_PER_SECOND) as link,
        scratch() as warm,
    ):
        bench = Bench(options.lamina, store, link)
        print(bench.ask(warm, "doctor"), flush=True)
        image = bench.publish(options.layer)
        count_bytes(bench, options, image, warm)
        time_starts(bench, image, warm, options.rounds)
        time_full_reads(bench, image, options.rounds)


if __name__ == "__main__":
    main()
