"""A response that passed between the server and the application."""

import zlib
from typing import Any

from decodescope.backends.proxy.messages import ENCODING, HUNG_UP, MAX_BODY_BYTES
from decodescope.backends.server.link.exchange import Inflater
from decodescope.backends.server.link.messages import DATA, END
from decodescope.backends.server.stream import Stream
from decodescope.protocols.chunk import MalformedError, StreamError
from decodescope.protocols.protocol import as_object

_MAX_RAW_BYTES = 16_000_000


class OverheardStream(Stream):
    """The application got the response whatever we make of it, so ours is no failure of its."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._raw = bytearray()
        self._inflater: Inflater | None = None

    def take(self, time_ms: float, kind: int, value: Any) -> None:
        if kind == HUNG_UP:
            self.give_up(time_ms, "cancelled", "The application hung up before the reply ended.")
        elif kind == ENCODING and value in Inflater.ENCODINGS:
            self._inflater = Inflater()
        elif kind == ENCODING and value != b"identity":
            self.give_up(time_ms, "unread", "The reply was compressed, and not with gzip.")
        elif kind == END and not value and self._is_another_form():
            self.give_up(time_ms, "unread", "The reply was passed on, but it was no stream.")
        elif kind == DATA:
            self._take_data(time_ms, value)
        else:
            super().take(time_ms, kind, value)

    def _take_data(self, time_ms: float, data: bytes) -> None:
        try:
            for plain in (
                self._inflater.inflate(data, MAX_BODY_BYTES) if self._inflater else (data,)
            ):
                if len(self._raw) < _MAX_RAW_BYTES:
                    self._raw += plain
                super().take(time_ms, DATA, plain)
        except zlib.error:
            self.give_up(time_ms, "unread", "The reply could not be decompressed.")

    def _is_another_form(self) -> bool:
        """Whole JSON over many lines, where a stream was asked for."""
        whole = None if self.pieces or not self.request.is_streamed else as_object(bytes(self._raw))
        return whole is not None and "error" not in whole and self.reply.status == 200

    def fail(self, time_ms: float, error: StreamError) -> None:
        # A request that runs in the background is answered before it has run.
        if isinstance(error, MalformedError) or self.finish_word in ("queued", "in_progress"):
            self.give_up(time_ms, "unread", f"The reply was passed on, but not read. {error}")
        else:
            super().fail(time_ms, error)

    def give_up(self, time_ms: float, reason: str, problem: str) -> None:
        """Unless the reply has said how it ended, or is a refusal."""
        if not self.is_over and not self.finish_reason and self.reply.status in (0, 200):
            self.finish_reason, self.problem = reason, problem
        self.close(time_ms)

    def keep_raw_reply(self) -> None:
        """A key that is spread over chunks cannot be hidden in them, so that reply is not kept."""
        raw = bytes(self._raw)
        if self.finish_reason == "error":
            self.raw_reply = self._secrets.in_message(raw.decode(errors="replace")).encode()
        elif not self.is_redacted:
            self.raw_reply = self._secrets.in_body(raw)
