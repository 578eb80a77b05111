"""A process for work on a grammar that may hang, abort or eat memory, and so must be watched."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import Any

import psutil

from decodescope.errors import StoppedError

START_SECONDS = 180
# Forking a process that has threads, as torch's does, can deadlock.
CONTEXT = multiprocessing.get_context("spawn")
_POLL_SECONDS = 0.02


class Child:
    """It runs `serve(pipe, *arguments)`, whose messages are pairs of a kind and a body."""

    def __init__(self, serve: Callable[..., None], *arguments: object) -> None:
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        # Its CPU time, when it was last found silent.
        self.cpu_us = 0.0

    def send(self, message: object) -> None:
        # A process that has died is reported by `receive`.
        with suppress(OSError):
            self._pipe.send(message)

    def receive(self, stop: Event) -> tuple[str, Any]:
        """Its next message; or "memory" with its bytes if it is silent, or "crashed" with why."""
        if stop.is_set():
            raise StoppedError
        try:
            if self._pipe.poll(_POLL_SECONDS):
                kind, body = self._pipe.recv()
                return kind, body
            self.cpu_us = sum(psutil.Process(self.pid).cpu_times()[:2]) * 1e6
            return "memory", self.resident_bytes()
        except (EOFError, OSError, psutil.Error):
            self._process.join()
            status = self._process.exitcode or 0
            return "crashed", signal.strsignal(-status) if status < 0 else f"exit status {status}"

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).memory_info().rss
        return 0

    def wait_until_heard(self, stop: Event) -> None:
        """Returns once it has sent a message, or died."""
        deadline = time.monotonic() + START_SECONDS
        while not self._pipe.poll(_POLL_SECONDS) and time.monotonic() < deadline:
            if stop.is_set():
                raise StoppedError

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
