import os
import signal

from ..waiting import until
from . import smoke
from .support import FleetTest


class Smoke(FleetTest):
    def test_local_fleet(self) -> None:
        def restart_host(name: str) -> None:
            (host,) = (host for host in self.fleet.hosts if host.name == name)
            old = host.pid
            os.kill(old, signal.SIGTERM)
            until("the host to be started again", lambda: host.pid != old)

        smoke.check(self, self.site, self.fleet.servers[0], restart_host)
