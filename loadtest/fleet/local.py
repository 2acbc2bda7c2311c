"""Two builders, two gateways and three hosts, each a process of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from . import settings
from .client import Client
from .service import Service
from .site import Site
from .waiting import until


@dataclass(frozen=True)
class Fleet:
    site: Site
    builders: list[Service]
    gateways: list[Service]
    hosts: list[Service]

    @property
    def services(self) -> list[Service]:
        return self.builders + self.gateways + self.hosts

    @property
    def servers(self) -> list[str]:
        return [gateway.address for gateway in self.gateways]

    def wait_until_whole(self) -> None:
        """Returns once every gateway finds every host ready."""
        for server in self.servers:
            with closing(Client([server], self.site.admin)) as client:
                until(
                    "a gateway to find its hosts", lambda: client.ready_hosts() == len(self.hosts)
                )


@contextmanager
def running(site: Site) -> Iterator[Fleet]:
    def several(kind: str, count: int) -> list[Service]:
        return [Service(site, kind, n + 1) for n in range(count)]

    fleet = Fleet(site, several("builder", 2), several("gateway", 2), several("host", 3))
    builders: settings.Settings = {"builders": [builder.address for builder in fleet.builders]}
    hosts: settings.Settings = {"hosts": [host.address for host in fleet.hosts]}
    tiers = [
        {builder: settings.builder(site) for builder in fleet.builders},
        {host: settings.host(site, host.name) | builders for host in fleet.hosts},
        {gateway: settings.gateway(site) | builders | hosts for gateway in fleet.gateways},
    ]
    with ExitStack() as stack:
        for tier in tiers:
            for service, keys in tier.items():
                stack.enter_context(service.running(keys))
            for service in tier:
                service.wait_until_ready()
        fleet.wait_until_whole()
        yield fleet
