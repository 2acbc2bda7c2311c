"""One service's process, which is started again when it dies."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import ports, settings
from .site import Site
from .waiting import until

RESTART_SECONDS = 2


class Service:
    def __init__(self, site: Site, kind: str, number: int) -> None:
        self.site = site
        self.kind = kind
        self.name = f"{kind}-{number}"
        self.address = f"https://{ports.HOST}:{ports.reserve()}"
        self.metrics_address = f"{ports.HOST}:{ports.reserve()}"
        self.metrics_url = f"http://{self.metrics_address}/metrics"
        self.log = site.folder / "logs" / f"{self.name}.log"
        self._config = site.etc / f"{self.name}.toml"
        self._log_start = 0
        self._process: subprocess.Popen[bytes]
        self._keeper: threading.Thread
        self._stopping = threading.Event()
        self._lock = threading.Lock()

    @property
    def pid(self) -> int:
        return self._process.pid

    @contextmanager
    def running(self, keys: settings.Settings) -> Iterator[None]:
        listeners = {"listen": self.address, "metrics_listen": self.metrics_address}
        settings.write(self._config, listeners | keys)
        self._start()
        try:
            yield
        finally:
            self._kill()

    @contextmanager
    def killed(self) -> Iterator[None]:
        """Sends SIGKILL, and keeps the service down until the block ends."""
        self._kill()
        try:
            yield
        finally:
            self._start()
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        process, start = self._process, self._log_start

        def listens() -> bool:
            ended = process.poll() is not None
            said = self.log.read_bytes()[start:].decode(errors="replace")
            if ended:
                raise RuntimeError(f"{self.name} did not start:\n{said}")
            return "listening on" in said

        until(f"{self.name} to listen", listens)

    def _start(self) -> None:
        self._stopping.clear()
        self._spawn()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def _kill(self) -> None:
        with self._lock:
            self._stopping.set()
            self._process.kill()
        self._keeper.join()

    def _keep(self) -> None:
        while True:
            status = self._process.wait()
            if self._stopping.wait(RESTART_SECONDS):
                return
            with self._lock:
                if self._stopping.is_set():
                    return
                self._spawn()
            print(
                f"{self.name} ended with {status}, and is now process {self.pid}", file=sys.stderr
            )

    def _spawn(self) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [self.site.binaries / f"lamina-{self.kind}", "--config", self._config],
                env=self.site.inherited_variables() | self.site.service_variables(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
