"""The jobs of deploy/nomad, as they are, under a real agent."""

import json
import os
import unittest
from contextlib import closing
from pathlib import Path

from .. import leftovers, ports, settings, site
from ..client import Client
from ..waiting import until
from . import nomad, smoke
from .support import BINARIES, show_logs


@unittest.skipUnless(os.geteuid() == 0, "a Nomad client needs root")
class Nomad(unittest.TestCase):
    def test_jobs_pass_the_smoke_test(self) -> None:
        with site.prepared(BINARIES) as self.site:
            try:
                with nomad.running(self.site) as self.agent:
                    server = self.deploy()
                    smoke.check(self, self.site, server, self.restart_host)
            except Exception:
                show_logs(self.site.folder.glob("logs/*"))
                show_logs(self.site.folder.glob("nomad/alloc/*/alloc/logs/*.stderr.0"))
                raise

    def deploy(self) -> str:
        place, gateway_port = self.site, ports.reserve()
        settings.write(place.etc / "builder.toml", settings.builder(place))
        settings.write(place.etc / "gateway.toml", settings.gateway(place))
        settings.write(place.etc / "host.toml", settings.host(place, "host-1"))
        # The package would have made the user `lamina`.
        self.variables = {
            "builder": ["user=root"],
            "gateway": ["user=root", "count=1", f"port={gateway_port}"],
            "host": [f"port={ports.reserve()}"],
        }
        secrets = [f"{name}={value}" for name, value in place.service_variables().items()]
        for kind in self.variables:
            self.agent.ask("var", "put", f"nomad/jobs/lamina-{kind}", *secrets)
            self.run_job(kind)

        server = f"https://{ports.HOST}:{gateway_port}"
        with closing(Client([server], place.admin)) as client:
            until("the host", client.ready_hosts)
        until("the host's list of builders", lambda: self.listed_builders("host") == 2)
        until("the gateway's list of builders", lambda: self.listed_builders("gateway") == 2)
        return server

    def run_job(self, kind: str) -> None:
        variables = [f"bin_dir={BINARIES}", f"config_dir={self.site.etc}", *self.variables[kind]]
        options = [f"-var={variable}" for variable in variables]
        self.agent.ask("job", "run", "-detach", *options, f"{kind}.nomad.hcl")

    def listed_builders(self, kind: str) -> int:
        lists = self.site.folder.glob(f"nomad/alloc/*/{kind}/local/builders")
        return sum(len(path.read_text().split()) for path in lists)

    def restart_host(self, _name: str) -> None:
        """Restarts the task in place, then stops the whole job and runs it again."""
        (first,) = self.daemons()
        (allocation,) = json.loads(self.agent.ask("job", "allocs", "-json", "lamina-host"))
        self.agent.ask("alloc", "restart", allocation["ID"])
        until("another daemon", lambda: self.daemons() not in ([], [first]))

        self.agent.ask("job", "stop", "-detach", "lamina-host")
        status = ["alloc", "status", "-json", allocation["ID"]]
        until("its end", lambda: json.loads(self.agent.ask(*status))["ClientStatus"] == "complete")
        self.assertEqual(self.daemons(), [])
        self.run_job("host")

    def daemons(self) -> list[int]:
        def is_daemon(process: int) -> bool:
            try:
                words = Path(f"/proc/{process}/cmdline").read_text().split("\0")
            except OSError:
                return False
            return words[:2] == [str(BINARIES / "lamina-host"), "--config"]

        return list(filter(is_daemon, leftovers.find(self.site.folder)))
