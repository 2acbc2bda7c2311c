"""The public API, called as a careful client would: with retries that move between gateways."""

import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import grpc
from google.rpc import error_details_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status
from lamina.v1 import (
    host_pb2,
    host_pb2_grpc,
    process_pb2,
    process_pb2_grpc,
    sandbox_pb2,
    sandbox_pb2_grpc,
)

T = TypeVar("T")

# The first is gRPC's own, for a gateway that is gone.
RETRYABLE = {
    "UNAVAILABLE",
    "BUILDER_UNAVAILABLE",
    "HOST_DRAINING",
    "HOST_UNAVAILABLE",
    "OVERLOADED",
    "REGISTRY_UNAVAILABLE",
    "STORE_UNAVAILABLE",
}
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2.0
CHANNEL_OPTIONS = [("grpc.max_reconnect_backoff_ms", 2000), ("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class Credentials:
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    token_file: Path | None = None
    tenant: str | None = None

    def channel(self, server: str) -> grpc.Channel:
        if server.startswith("https://"):
            files = (self.ca_file, self.key_file, self.cert_file)
            tls = grpc.ssl_channel_credentials(*(it.read_bytes() if it else None for it in files))
            return grpc.secure_channel(server.removeprefix("https://"), tls, CHANNEL_OPTIONS)
        if server.startswith("http://"):
            return grpc.insecure_channel(server.removeprefix("http://"), CHANNEL_OPTIONS)
        if server.startswith("unix:"):
            authority = ("grpc.default_authority", "localhost")
            return grpc.insecure_channel(server, [*CHANNEL_OPTIONS, authority])
        raise ValueError(f"{server} is not https://HOST:PORT, http://HOST:PORT or unix:PATH")

    def headers(self) -> tuple[tuple[str, str], ...]:
        headers = []
        if self.token_file:
            headers.append(("authorization", f"Bearer {self.token_file.read_text().strip()}"))
        if self.tenant:
            headers.append(("lamina-tenant", self.tenant))
        return tuple(headers)


class Failure(Exception):
    """`reason` is the API's, or else the name of gRPC's code."""

    def __init__(self, reason: str, message: str, retry_seconds: float = 0) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason = reason
        self.retry_seconds = retry_seconds


def failure_of(error: grpc.RpcError) -> Failure:
    assert isinstance(error, grpc.Call)
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    status = rpc_status.from_call(error)
    for detail in status.details if status else []:
        detail.Unpack(info)
        detail.Unpack(retry)
    delay = retry.retry_delay.ToTimedelta().total_seconds()
    return Failure(info.reason or error.code().name, error.details() or "", delay)


class Client:
    """Each call gets `patience` seconds for all its tries, and notes their causes in `retries`."""

    def __init__(
        self, servers: Sequence[str], credentials: Credentials, patience: float = 300
    ) -> None:
        self._channels = [credentials.channel(server) for server in servers]
        self._headers = credentials.headers()
        self._patience = patience
        self._turns = itertools.count()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def create(
        self, request: sandbox_pb2.CreateSandboxRequest, retries: list[str]
    ) -> sandbox_pb2.Sandbox:
        def attempt(channel: grpc.Channel, timeout: float) -> sandbox_pb2.Sandbox:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            return stub.CreateSandbox(request, timeout=timeout, metadata=self._headers)

        return self._insist(attempt, retries)

    def run(self, sandbox: str, args: Sequence[str], retries: list[str]) -> bytes:
        """The output of a command that must succeed. A retry runs it again."""
        command = process_pb2.Command(args=args)
        start = process_pb2.StartProcessRequest(sandbox=sandbox, command=command)

        def attempt(channel: grpc.Channel, timeout: float) -> bytes:
            stub = process_pb2_grpc.ProcessServiceStub(channel)
            requests = iter([process_pb2.ExecRequest(start=start)])
            events = list(stub.Exec(requests, timeout=timeout, metadata=self._headers))
            output = b"".join(event.output.data for event in events)
            if not events or not events[-1].HasField("exit"):
                raise Failure("NO_EXIT", "the stream ended before the command did")
            if events[-1].exit.code or events[-1].exit.signal:
                raise Failure("COMMAND_FAILED", f"{events[-1].exit} after {output[-200:]!r}")
            return output

        return self._insist(attempt, retries)

    def delete(self, sandbox: str, retries: list[str]) -> None:
        request = sandbox_pb2.DeleteSandboxRequest(sandbox=sandbox, force=True)

        def attempt(channel: grpc.Channel, timeout: float) -> None:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            stub.DeleteSandbox(request, timeout=timeout, metadata=self._headers)

        earlier = len(retries)
        try:
            self._insist(attempt, retries)
        except Failure as failure:
            # A try whose answer was lost may have done it.
            if failure.reason != "SANDBOX_NOT_FOUND" or len(retries) == earlier:
                raise

    def sandboxes(self, labels: Mapping[str, str]) -> list[sandbox_pb2.Sandbox]:
        """Those of every host. A host that does not answer is waited for."""

        def attempt(channel: grpc.Channel, timeout: float) -> list[sandbox_pb2.Sandbox]:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            request = sandbox_pb2.ListSandboxesRequest(labels=labels)
            found: list[sandbox_pb2.Sandbox] = []
            while True:
                page = stub.ListSandboxes(request, timeout=timeout, metadata=self._headers)
                if page.unreachable:
                    raise Failure("HOST_UNAVAILABLE", ", ".join(page.unreachable))
                found += page.sandboxes
                if not page.next_page_token:
                    return found
                request.page_token = page.next_page_token

        return self._insist(attempt, [])

    def hosts(self) -> list[host_pb2.Host]:
        """The first thousand."""

        def attempt(channel: grpc.Channel, timeout: float) -> list[host_pb2.Host]:
            stub = host_pb2_grpc.HostServiceStub(channel)
            request = host_pb2.ListHostsRequest(page_size=1000)
            return list(stub.ListHosts(request, timeout=timeout, metadata=self._headers).hosts)

        return self._insist(attempt, [])

    def ready_hosts(self) -> int:
        return sum(host.state == host_pb2.Host.STATE_READY for host in self.hosts())

    def _insist(self, attempt: Callable[[grpc.Channel, float], T], retries: list[str]) -> T:
        deadline = time.monotonic() + self._patience
        turn, longest = next(self._turns), FIRST_PAUSE_SECONDS
        while True:
            channel = self._channels[turn % len(self._channels)]
            try:
                return attempt(channel, deadline - time.monotonic())
            except grpc.RpcError as error:
                failure = failure_of(error)
            except Failure as raised:
                failure = raised
            pause = failure.retry_seconds + random.uniform(longest / 2, longest)
            if failure.reason not in RETRYABLE or time.monotonic() + pause > deadline:
                raise failure
            retries.append(failure.reason)
            time.sleep(pause)
            turn, longest = turn + 1, min(2 * longest, LONGEST_PAUSE_SECONDS)
