"""Starts each configuration of a server when it is wanted, and one at a time."""

import math
import secrets
import socket
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Self

from decodescope.backends.backend import Backend, Begin, Record
from decodescope.backends.launch.command import Configuration, filled, key_given_in
from decodescope.backends.launch.process import Ports, ServerProcess
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError, ServerEndedError, StoppedError
from decodescope.session.info import Outcome, Progress
from decodescope.spec.declaration import SERVER_BACKEND
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values

MAX_START_SECONDS = 1800
_POLL_SECONDS = 0.1
# A request fails a moment before its server's keeper tells of the end.
_DYING_SECONDS = 0.5


class Launcher:
    """Close it, or use `with`."""

    def __init__(
        self, ssh: str | None = None, api_key: str | None = None, keeps_the_model: bool = False
    ) -> None:
        """Unless it `keeps_the_model`, a server's only model takes the place of the spec's."""
        self.ssh, self.api_key, self.keeps_the_model = ssh, api_key, keeps_the_model
        self.running: LaunchedServer | None = None
        # On the monotonic clock. No server is waited for past it.
        self.deadline = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.running:
            self.running.close()


class LaunchedServer(Backend):
    """Every run finds the prompt cache cold, if need be by starting the server anew."""

    name = SERVER_BACKEND

    def __init__(
        self, launcher: Launcher, configuration: Configuration, restarts: bool = True
    ) -> None:
        """A load sweep needs no restarts, since it never sends the same prompt twice unasked."""
        self._launcher, self._configuration, self._restarts = launcher, configuration, restarts
        self._started: tuple[ServerProcess, Server] | None = None
        # Whether its cache may hold what the next run would find.
        self._is_used = False
        self.start_seconds = 0.0

    @property
    def return_seconds(self) -> float:
        return 0 if self._is_used else self.start_seconds

    def close(self) -> None:
        if self._started:
            (process, server), self._started = self._started, None
            server.close()
            process.close()

    def records(self, spec: RunSpec, stop: Event) -> Generator[Record]:
        self.check_alive()
        is_fresh = not self._started or self._is_used
        try:
            if is_fresh:
                yield from self._start(stop)
        except StoppedError:
            yield Outcome(status="stopped")
            return
        assert self._started
        server, has_failures = self._started[1], False
        if len(server.models) == 1 and not self._launcher.keeps_the_model:
            spec = with_values(spec, {"model": server.models[0]})
        try:
            for record in server.records(spec, stop):
                if isinstance(record, Begin):
                    record = self._described(record, is_fresh)
                elif isinstance(record, dict) and "results" in record:
                    has_failures |= bool((record["results"]["finish_reason"] == b"error").any())
                elif isinstance(record, Outcome):
                    self.check_alive(_DYING_SECONDS * has_failures)
                yield record
        except DecodescopeError:
            self.check_alive(_DYING_SECONDS)
            raise

    def _described(self, begin: Begin, is_fresh: bool) -> Begin:
        """Its port was chosen by chance, and says nothing."""
        info = begin.info
        assert info.server
        self._is_used = self._restarts and info.spec.keep_cache and not info.server.starts_cold
        facts = {"url": "", "starts_cold": is_fresh or info.server.starts_cold}
        server = info.server.model_copy(update=facts)
        return begin._replace(info=info.model_copy(update={"server": server}))

    def _start(self, stop: Event) -> Generator[Progress]:
        launcher, began = self._launcher, time.monotonic()
        launcher.close()
        launcher.running, self._is_used = self, False
        ports = _free_ports(is_remote=bool(launcher.ssh))
        words = filled(self._configuration.words, {"port": str(ports.its)})
        server = Server(f"http://127.0.0.1:{ports.ours}", launcher.api_key or key_given_in(words))
        self._started = (process := ServerProcess(words, launcher.ssh, ports=ports)), server
        while not _is_ready(server, stop):
            self.check_alive(has_started=False)
            if time.monotonic() - began > MAX_START_SECONDS:
                problem = f"The server took no requests in {MAX_START_SECONDS // 60} minutes."
                raise ServerEndedError(problem, process.end_of_output())
            if time.monotonic() > launcher.deadline:
                raise ServerEndedError("The time ran out while it was starting.", "")
            yield Progress(text=f"Starting {self._configuration.name or 'the server'}")
            stop.wait(_POLL_SECONDS)
        _warm_up(server, stop)
        self.start_seconds = time.monotonic() - began

    def check_alive(self, patience: float = 0, has_started: bool = True) -> None:
        if not self._started:
            return
        process, deadline = self._started[0], time.monotonic() + patience
        while process.is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 2)
        process.check()
        if process.status is not None:
            how = "died" if has_started else "ended before it took requests"
            problem = f"The server {how}, with status {process.status}."
            output, key = process.end_of_output(), self._launcher.api_key
            raise ServerEndedError(problem, output.replace(key, "…") if key else output)


def _free_ports(is_remote: bool) -> Ports:
    """Over ssh, the keeper checks that the second is free there."""
    with (
        socket.create_server(("127.0.0.1", 0)) as ours,
        socket.create_server(("127.0.0.1", 0)) as its,
    ):
        return Ports(ours.getsockname()[1], (its if is_remote else ours).getsockname()[1])


def _is_ready(server: Server, stop: Event) -> bool:
    """llama-server and SGLang listen, and answer 503, while they load."""
    if server.link.ask("/health", stop=stop).status in (0, 503):
        return False
    with suppress(DecodescopeError):
        server.recognise(stop)
        return True
    return False


def _warm_up(server: Server, stop: Event) -> None:
    """A first request pages the weights in. If it fails, the timed ones will say why."""
    if len(server.models) != 1:
        return
    spec = make_spec({"prompt": secrets.token_hex(8), "max_tokens": 2, "detail": "timing"})
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        suppress(DecodescopeError),
    ):
        server.run(spec, Path(folder, "warm-up.h5"), stop=stop)
