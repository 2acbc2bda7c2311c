"""A real Nomad agent on loopback, which is its own server and only client."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .. import leftovers, ports
from ..site import Site, output_of
from ..waiting import until
from .support import CHECKOUT

JOBS = CHECKOUT / "deploy/nomad"
CGROUPS = Path("/sys/fs/cgroup")
# Takes pairs of a cgroup and its hierarchy's root, then `--` and a command.
NEST = """
while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" && mount --bind "$1" "$2" || exit; shift 2; done
shift
exec "$@"
"""


@dataclass(frozen=True)
class Agent:
    env: dict[str, str]

    def ask(self, *words: str | Path) -> str:
        return output_of(["nomad", *words], self.env, JOBS)


@contextmanager
def running(site: Site) -> Iterator[Agent]:
    http, rpc, serf = (ports.reserve() for _ in range(3))
    config = {
        "name": "test",
        "data_dir": str(site.folder / "nomad"),
        "bind_addr": ports.HOST,
        "ports": {"http": http, "rpc": rpc, "serf": serf},
        "advertise": dict.fromkeys(("http", "rpc", "serf"), ports.HOST),
        "disable_update_check": True,
        "consul": dict.fromkeys(("auto_advertise", "server_auto_join", "client_auto_join"), False),
        "server": {"enabled": True, "bootstrap_expect": 1, "heartbeat_grace": "5m"},
        "client": {
            "enabled": True,
            "servers": [f"{ports.HOST}:{rpc}"],
            "network_interface": "lo",
            "preferred_address_family": "ipv4",
            "cpu_total_compute": 100_000,
            "memory_total_mb": 100_000,
            "meta": {"lamina_host": "true"},
            "options": {
                "driver.allowlist": "raw_exec",
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
            },
        },
        "plugin": {"raw_exec": {"config": {"enabled": True}}},
    }
    path = site.etc / "nomad.json"
    path.write_text(json.dumps(config))
    env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": f"http://{ports.HOST}:{http}"}
    agent = Agent(env)

    with (
        nested_cgroups(site.folder.name) as pairs,
        (site.folder / "logs/nomad.log").open("w") as log,
    ):
        command = ["unshare", "--mount", "sh", "-c", NEST, "sh", *pairs, "--"]
        command += ["nomad", "agent", f"-config={path}"]
        marked = env | {leftovers.MARK: str(site.folder)}
        process = subprocess.Popen(command, env=marked, stdout=log, stderr=log)

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"Nomad exited with {process.returncode}")
            with suppress(RuntimeError):
                nodes = json.loads(agent.ask("node", "status", "-json"))
                return any(node["Status"] == "ready" for node in nodes)
            return False

        try:
            until("Nomad's client", is_ready, pause=1)
            yield agent
        finally:
            leftovers.kill(site.folder)
            process.wait()


@contextmanager
def nested_cgroups(name: str) -> Iterator[list[str]]:
    """New cgroups under this process's, to be the roots that Nomad sees, and the real roots.

    Its tasks then stay within our limits, and it leaves no cgroup behind. That works only with
    cgroup v1, where a cgroup may have both processes and controlled children.
    """
    made: dict[Path, Path] = {}
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            root = CGROUPS / controllers
            if controllers and root.exists():
                cgroup = root / path.lstrip("/") / name
                cgroup.mkdir()
                made[cgroup] = root
                for file in ("cpuset.cpus", "cpuset.mems"):
                    if (cgroup / file).exists():
                        (cgroup / file).write_text((cgroup.parent / file).read_text())
        yield [str(path) for pair in made.items() for path in pair]
    finally:
        until("Nomad's cgroups to empty", lambda: all(map(remove_cgroups, made)))


def remove_cgroups(top: Path) -> bool:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not top.exists()
