"""Reads a run's records in batches, since each waking of the client takes a core from the model."""

import io
import time
from typing import Any

from decodescope.backends.local.wire import Message

# The engine sets its pipe to this size on Linux.
PIPE_BYTES = 2**20
_REST_SECONDS = 0.08


class PacedPipe(io.RawIOBase):
    """The records wait in the pipe, so they outlive an engine that hangs or crashes."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._may_rest, self._largest_message = False, 0
        self._last_read, self._bytes_per_second = time.monotonic(), 0.0

    def readable(self) -> bool:
        return True

    def saw(self, message: Message) -> None:
        self._may_rest = message.kind == "rows"
        size = sum(rows.nbytes for rows in message.rows.values())
        self._largest_message = max(self._largest_message, size) if self._may_rest else 0

    def readinto(self, buffer: Any) -> int:
        # A full pipe would make the decode loop wait.
        expected = 2 * self._bytes_per_second * _REST_SECONDS + self._largest_message
        if self._may_rest and expected < 0.9 * PIPE_BYTES:
            time.sleep(_REST_SECONDS)
        count: int = self._pipe.readinto(buffer)
        earlier, self._last_read = self._last_read, time.monotonic()
        self._bytes_per_second = count / max(self._last_read - earlier, 1e-6)
        return count
