"""The smoke test, which a fleet must pass however it was deployed."""

import json
import unittest
from collections.abc import Callable
from contextlib import closing

from lamina.v1 import host_pb2

from ..client import Client
from ..site import Site
from ..waiting import until

# Ends only once it is told to, so its last words show that it was never interrupted.
WAITER = "echo before; until [ -e /go ]; do sleep 1; done; echo after"


def check(
    test: unittest.TestCase, site: Site, server: str, restart_host: Callable[[str], None]
) -> None:
    """`restart_host` gets a host's name, and returns once its old process has ended."""

    def lamina(*words: str) -> str:
        return site.lamina(server, *words)

    image = site.images.family("smoke", 1)[0].name
    test.assertEqual(lamina("run", image, "--", "echo", "hello"), "hello\n")

    sandbox = lamina("sandbox", "create", "--name", "smoke", image).strip()
    command = lamina("sandbox", "exec", "-d", "smoke", "--", "sh", "-c", WAITER).strip()
    before = json.loads(lamina("sandbox", "inspect", "smoke"))
    test.assertEqual(before["id"], sandbox)

    with closing(Client([server], site.admin)) as client:
        (name,) = (host.name for host in client.hosts() if host.id == before["host_id"])
        test.assertIn(name, lamina("host", "ls"))
        restart_host(name)
        client.run(sandbox, ["touch", "/go"], [])
        ready = (name, host_pb2.Host.STATE_READY)
        until("the host's return", lambda: ready in [(it.name, it.state) for it in client.hosts()])

    test.assertEqual(lamina("sandbox", "logs", "-f", "smoke", command), "before\nafter\n")
    after = json.loads(lamina("sandbox", "inspect", "smoke"))
    test.assertEqual((after["state"], after["vmm_pid"]), ("running", before["vmm_pid"]))
    lamina("sandbox", "rm", "-f", "smoke")
    test.assertNotIn(sandbox, lamina("sandbox", "ls", "-q"))
