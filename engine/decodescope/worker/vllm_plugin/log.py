"""A bounded buffer, and the thread that writes it to a file. Nothing here makes vLLM wait."""

import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec

from decodescope import __version__
from decodescope.backends.inside.messages import GREETING, LENGTH, Dropped, Message, Note
from decodescope.backends.launch.keeper import LOG_SUFFIX

# A function gives its message once the GPU has got that far, and None until then.
Entry: TypeAlias = Message | Callable[[], Message | None]
BUFFER_BYTES, MAX_LOG_BYTES = 64_000_000, 4_000_000_000
# A log is a row of files, so that those which have been read can be deleted.
FILE_BYTES = 32_000_000
_USUAL_BYTES = 2000
_WRITE_SECONDS = 0.1
_ORIGIN = time.time() - time.perf_counter()


def now_ms() -> float:
    return (time.perf_counter() + _ORIGIN) * 1000


class Log:
    def __init__(self, folder: Path) -> None:
        self.name = f"{time.time_ns()}-{socket.gethostname()}-{os.getpid()}"
        self.is_on = True
        self._folder, self._files = folder, 0
        self._buffer: deque[tuple[Entry, int]] = deque()
        self._bytes_put = self._bytes_taken = self._dropped = 0
        self._putting, self._writing = threading.Lock(), threading.Lock()
        self._file_bytes = 0
        self._encode = msgspec.msgpack.Encoder().encode

    def start(self) -> None:
        threading.Thread(target=self._keep_writing, name="decodescope", daemon=True).start()
        # Unlike atexit, this also runs in the processes that vLLM starts.
        multiprocessing.util.Finalize(None, self.write, exitpriority=0)

    def put(self, entry: Entry, extra_bytes: int = 0) -> None:
        """Drops it if the buffer is full."""
        size = _USUAL_BYTES + extra_bytes
        with self._putting:
            if self._bytes_put - self._bytes_taken + size > BUFFER_BYTES:
                self._dropped += 1
                return
            if self._dropped:
                self._buffer.append((Dropped(self._dropped), 0))
                self._dropped = 0
            self._bytes_put += size
            self._buffer.append((entry, size))

    def turn_off(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            text = f"The plug-in turned itself off: {reason}"
            self._buffer.append((Note(text, is_the_end=True), 0))
            with suppress(OSError):
                print(f"decodescope: {text}", file=sys.stderr, flush=True)

    def fail(self, error: Exception) -> None:
        self.turn_off(f"{type(error).__name__}: {error}"[:300])

    def _keep_writing(self) -> None:
        while self.is_on or self._buffer:
            time.sleep(_WRITE_SECONDS)
            self.write()

    def write(self) -> None:
        with self._writing:
            try:
                if data := self._take():
                    self._append(data)
            except FileNotFoundError:
                self.turn_off(f"{self._folder} is not there, or its logs were deleted.")
                self._buffer.clear()
            except Exception as error:
                self._buffer.clear()
                self.fail(error)

    def _take(self) -> bytes:
        parts = []
        while self._buffer:
            entry, size = self._buffer[0]
            if (message := entry() if callable(entry) else entry) is None:
                break
            data = self._encode(message)
            parts += [LENGTH.pack(len(data)), data]
            self._buffer.popleft()
            self._bytes_taken += size
        with self._putting:
            if self._dropped and not self._buffer:
                self._buffer.append((Dropped(self._dropped), 0))
                self._dropped = 0
        return b"".join(parts)

    def _append(self, data: bytes) -> None:
        if not self._files:
            data = GREETING + __version__.encode() + b"\n" + data
        elif not self._path.exists():
            raise FileNotFoundError
        if not self._files or self._file_bytes > FILE_BYTES:
            self._files, self._file_bytes = self._files + 1, 0
            if FILE_BYTES * len(list(self._folder.glob(f"{self.name}.*"))) >= MAX_LOG_BYTES:
                self.turn_off(f"its log reached the limit of {MAX_LOG_BYTES / 1e9:g} GB.")
        # Closing it each time lets another host that shares the folder see it.
        with self._path.open("ab") as file:
            self._file_bytes += file.write(data)

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.name}.{self._files:06}{LOG_SUFFIX}"
