"""Loopback ports that stay free while their server is down."""

import random
import socket

HOST = "127.0.0.1"
# Below those that the kernel gives to outgoing connections, and those that Nomad gives to tasks.
CANDIDATES = range(10_000, 20_000)

_claims: list[socket.socket] = []


def reserve() -> int:
    """A port that no other fleet on this machine gets while this process lives."""
    for port in random.sample(CANDIDATES, 200):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0lamina-fleet-port-{port}")
            socket.create_server((HOST, port)).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise OSError(f"no port is free from {CANDIDATES.start} to {CANDIDATES.stop}")
