"""Reads a run's records in batches, since each waking of the client takes a core from the model."""

import io
import sys
import time
from typing import Any

from decodescope.backends.local.wire import Message

PIPE_BYTES = 2**20
_REST_SECONDS = 0.08


def widen_pipe(descriptor: int) -> bool:
    """Whether the pipe now holds `PIPE_BYTES`. Only Linux can do it, and it may refuse."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    except OSError:
        return False
    return True


class PacedPipe(io.RawIOBase):
    """The records wait in the pipe, so they outlive an engine that hangs or crashes."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._rows_since: float | None = None
        self._largest_message = 0
        self._last_read, self._bytes_per_second = time.monotonic(), 0.0

    def readable(self) -> bool:
        return True

    def saw(self, message: Message) -> None:
        if message.kind != "rows":
            self._rows_since, self._largest_message = None, 0
            return
        self._rows_since = self._rows_since or time.monotonic()
        size = sum(rows.nbytes for rows in message.rows.values())
        self._largest_message = max(self._largest_message, size)

    def readinto(self, buffer: Any) -> int:
        # A full pipe would make the decode loop wait.
        expected = 2 * self._bytes_per_second * _REST_SECONDS + self._largest_message
        if self._rows_since and expected < 0.9 * PIPE_BYTES:
            # A short run is not kept waiting for longer than it took.
            time.sleep(min(_REST_SECONDS, time.monotonic() - self._rows_since))
        count: int = self._pipe.readinto(buffer)
        earlier, self._last_read = self._last_read, time.monotonic()
        self._bytes_per_second = count / max(self._last_read - earlier, 1e-6)
        return count
