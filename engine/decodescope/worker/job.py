"""One request from the client, and the way back to it."""

import threading
from typing import IO, Any

from decodescope.backends.local import wire
from decodescope.session.info import Progress
from decodescope.session.records import Rows


class EngineJob:
    def __init__(self, request: wire.Message, replies: IO[bytes]) -> None:
        self.request = request
        self.stop = threading.Event()
        self.go = threading.Event()
        self._replies = replies
        # Downloads report their progress from several threads.
        self._lock = threading.Lock()

    def send(self, kind: str, body: Any = None, rows: Rows | None = None) -> None:
        with self._lock:
            wire.send(self._replies, kind, body, rows)

    def record(self, rows: Rows) -> None:
        self.send("rows", rows=rows)

    def progress(self, text: str, fraction: float | None = None) -> None:
        self.send("progress", Progress(text=text, fraction=fraction).model_dump())
