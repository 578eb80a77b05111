"""The engine process, seen from outside: here, in another Python, or on another host."""

import io
import os
import queue
import signal
import threading
from contextlib import suppress
from typing import IO, Any

import psutil

from decodescope.backends.local import wire
from decodescope.backends.local.location import Location, launch
from decodescope.backends.local.pacing import PIPE_BYTES, PacedPipe, widen_pipe
from decodescope.errors import DecodescopeError, LinkLostError
from decodescope.session.records import Rows

_SSH_FAILED = 255
_PING_SECONDS = 2


class EngineProcess:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._process, self._log = launch(location)
        self._inbox: queue.SimpleQueue[wire.Message | DecodescopeError] = queue.SimpleQueue()
        # Sent by a thread, so that a link that has stalled cannot keep Stop from working.
        self._outbox: queue.SimpleQueue[tuple[str, Any, Rows | None] | None] = queue.SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="engine link", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, kind: str, body: Any = None, rows: Rows | None = None) -> None:
        self._outbox.put((kind, body, rows))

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
        with suppress(psutil.Error):
            if self.alive:
                for child in psutil.Process(self.pid).children(recursive=True):
                    child.kill()
        self._process.kill()

    def _write(self) -> None:
        assert self._process.stdin
        # A dead process is reported by `receive`, with its cause.
        with suppress(OSError), self._process.stdin as stream:
            while True:
                try:
                    message = self._outbox.get(
                        timeout=_PING_SECONDS if self._location.ssh else None
                    )
                except queue.Empty:
                    message = ("ping", None, None)
                if message is None:
                    return
                wire.send(stream, *message)

    def _read(self) -> None:
        assert self._process.stdout
        pipe = PacedPipe(io.FileIO(self._process.stdout.fileno(), closefd=False))
        # A narrow pipe would fill during each rest, and hold the engine up.
        is_paced = not self._location.ssh and widen_pipe(self._process.stdout.fileno())
        with self._log, self._process.stdout, io.BufferedReader(pipe, PIPE_BYTES) as stream:
            greeted, problem = False, None
            try:
                self._check_version(stream)
                greeted = True
                while True:
                    self._inbox.put(message := wire.receive(stream))
                    if is_paced:
                        pipe.saw(message)
            except DecodescopeError as error:
                problem = error
                self.kill()
            except EOFError:
                pass
            self._outbox.put(None)
            status = self._process.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        self._inbox.put(problem or self._explain(status, greeted, "".join(lines[-1:])))

    def _check_version(self, stream: IO[bytes]) -> None:
        if (theirs := wire.read_greeting(stream)) != (ours := wire.version()):
            raise DecodescopeError(
                f"The engine in {self._location} is decodescope {theirs}, and this is {ours}. "
                "Install the same version in both."
            )

    def _explain(self, status: int, greeted: bool, last_line: str) -> DecodescopeError:
        last_words = f" Its last output was: {last_line}" if last_line else ""
        if (host := self._location.ssh) and (status == _SSH_FAILED or status < 0):
            if greeted:
                return LinkLostError(
                    f"The link to {host} dropped, or the engine there was killed.{last_words}"
                )
            return DecodescopeError(
                f"Cannot reach {host}. Check that `ssh {host}` needs no password.{last_words}"
            )
        if not greeted and any(self._location):
            return DecodescopeError(
                f"The engine did not start in {self._location}. Check that path, and that "
                f"decodescope is installed in it.{last_words}"
            )
        if status == -9:
            return DecodescopeError(
                "The engine process was killed, most often by the system when memory runs out. "
                "Run again, with a smaller model or dtype if it recurs."
            )
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return DecodescopeError(
            f"The engine process died ({cause}). Run again to start a new one; if it recurs, "
            f"try another grammar engine or device.{last_words}"
        )
