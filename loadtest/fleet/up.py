"""Runs a fleet on loopback until it is interrupted."""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path
from types import FrameType

from . import local, site
from .images import Image

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
IMAGES = 6


def main() -> None:
    argparse.ArgumentParser(prog="scripts/fleet", description=__doc__).parse_args()
    for ending in ENDINGS:
        signal.signal(ending, leave)
    with site.prepared(Path(os.environ["BINARIES"])) as place, local.running(place) as fleet:
        print(directions(fleet, place.images.family("app", IMAGES)), flush=True)
        while True:
            signal.pause()


def leave(_signal: int, _frame: FrameType | None) -> None:
    # A second Ctrl-C must not cut the cleaning short.
    for ending in ENDINGS:
        signal.signal(ending, signal.SIG_IGN)
    print("\nRemoving the fleet.", flush=True)
    sys.exit(0)


def directions(fleet: local.Fleet, images: list[Image]) -> str:
    folder = fleet.site.folder
    variables = fleet.site.client_variables(fleet.servers[0]) | {
        "LOAD_SERVERS": " ".join(fleet.servers),
        "LOAD_IMAGES": " ".join(image.name for image in images),
        "LOAD_METRICS": " ".join(it.metrics_url for it in fleet.hosts + fleet.builders),
    }
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    exports.append(f'export PATH={shlex.quote(str(fleet.site.binaries))}:"$PATH"\n')
    (folder / "env").write_text("".join(exports))
    services = "\n".join(
        f"{it.name:<10} process {it.pid:<8} {it.address}  {it.metrics_url}" for it in fleet.services
    )
    return f"""{services}

The logs are in {folder}/logs. In another shell:

    . {shlex.quote(str(folder / "env"))}
    lamina host ls
    lamina run {images[0].name} -- uname -a
    scripts/fleet load --rate 0.5 --count 30

The fleet is up. Ctrl-C removes it, with its sandboxes."""


if __name__ == "__main__":
    main()
