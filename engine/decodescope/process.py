"""The engine process, seen from outside."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

import psutil

from decodescope import wire
from decodescope.errors import DecodescopeError
from decodescope.records import Rows


def engine_command() -> list[str]:
    # -P: a torch.py in the user's folder must not be imported.
    return [sys.executable, "-P", "-m", "decodescope.worker"]


class EngineProcess:
    def __init__(self) -> None:
        # Libraries chatter on stderr; it is kept only to explain a crash.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `_read`)
        self._process = subprocess.Popen(
            engine_command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("DECODESCOPE_DEBUG") else self._log,
            # Ctrl+C is for the client, which then stops the run in good order.
            start_new_session=True,
        )
        self._inbox: queue.SimpleQueue[wire.Message | DecodescopeError] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="engine reader", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, kind: str, body: Any = None, rows: Rows | None = None) -> None:
        assert self._process.stdin
        # A dead process is reported by `receive`, with its cause.
        with suppress(OSError):
            wire.send(self._process.stdin, kind, body, rows)

    def receive(self, timeout: float | None = None) -> wire.Message | None:
        """The next message, or None after the timeout. Raises once the process has died."""
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(message, DecodescopeError):
            raise message
        return message

    def kill(self) -> None:
        """End it at once; the reader thread waits for it, since freeing a GPU can take seconds."""
        assert self._process.stdin
        with suppress(psutil.Error):
            for trial in psutil.Process(self.pid).children() if self.alive else []:
                trial.kill()
        self._process.kill()
        with suppress(OSError):
            self._process.stdin.close()

    def _read(self) -> None:
        assert self._process.stdout
        with self._log, self._process.stdout as stream:
            with suppress(EOFError):
                while True:
                    self._inbox.put(wire.receive(stream))
            status = self._process.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
            log = self._log.read().decode(errors="replace")
        self._inbox.put(DecodescopeError(_explain_death(status, log)))


def _explain_death(status: int, log: str) -> str:
    if status == -9:
        return (
            "The engine process was killed, most often by the system when memory runs out. "
            "Run again, with a smaller model or dtype if it recurs."
        )
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_lines = log.strip().splitlines()[-1:]
    last_words = f" Its last output was: {last_lines[0]}" if last_lines else ""
    return (
        f"The engine process died ({cause}). Run again to start a new one; if it recurs, "
        f"try another grammar engine or device.{last_words}"
    )
