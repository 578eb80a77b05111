"""One HTTP request and its response, on a connection of their own.

llama-server closes a connection that it has promised to keep, so a pool would lose requests. No
redirect is followed, so a key goes only to the host that the user named.
"""

import asyncio
import ssl
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import httptools

from decodescope.backends.server.link.messages import DATA, STATUS, Endpoint, Event

_CONNECT_SECONDS = 10
_tls_context = cache(ssl.create_default_context)


async def connect(endpoint: Endpoint, protocol: asyncio.Protocol) -> asyncio.Transport:
    async with asyncio.timeout(_CONNECT_SECONDS):
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: protocol,
            endpoint.host,
            endpoint.port,
            ssl=_tls_context() if endpoint.is_tls else None,
        )
    return transport


def why_not_connected(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return f"Cannot connect: no answer within {_CONNECT_SECONDS} s."
    return f"Cannot connect: {str(error.strerror or error).rstrip('.') or 'it was closed'}."


class Inflater:
    """For gzip and deflate, in which each chunk may have been compressed by itself."""

    ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
    # zlib then takes both gzip's header and its own.
    _EITHER_HEADER = 32 + zlib.MAX_WBITS

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(self._EITHER_HEADER)

    def inflate(self, data: bytes, max_bytes: int) -> Iterator[bytes]:
        while data:
            yield self._zlib.decompress(data, max_bytes)
            data = self._zlib.unused_data
            if self._zlib.eof:
                self._zlib = zlib.decompressobj(self._EITHER_HEADER)


class Exchange(asyncio.Protocol):
    """Bytes are stamped in the event loop's own callback, before anything reads them."""

    def __init__(
        self, call: int, max_bytes: int, clock: Callable[[], float], log: Callable[[Event], None]
    ) -> None:
        self._call, self._max_bytes, self._clock, self._log = call, max_bytes, clock, log
        self._parser: Any = httptools.HttpResponseParser(self)
        self._byte_count, self._arrived_ms = 0, 0.0
        self._inflater: Inflater | None = None
        # What went wrong, or "".
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._arrived_ms = self._clock()
        if not self._has_room_for(data):
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end("The server's answer is not valid HTTP. Check the port, and http or https.")

    def connection_lost(self, error: Exception | None) -> None:
        self._end(f"The connection broke: {error}." if error else "")
        # The parser refers back to this, and a cycle would wait for the garbage collector.
        self._parser = None

    def on_header(self, name: bytes, value: bytes) -> None:
        """We ask for no compression, but some proxies compress all the same."""
        if name.lower() != b"content-encoding" or value.lower() == b"identity":
            return
        if value.lower() in Inflater.ENCODINGS:
            self._inflater = Inflater()
        else:
            self._end("The server compressed its answer, and not with gzip. Turn that off.")

    def on_headers_complete(self) -> None:
        self._log((self._call, self._arrived_ms, STATUS, self._parser.get_status_code()))

    def on_body(self, body: bytes) -> None:
        if not self._inflater:
            self._log((self._call, self._arrived_ms, DATA, body))
            return
        for plain in self._inflater.inflate(body, self._max_bytes):
            if not self._has_room_for(plain):
                return
            self._log((self._call, self._arrived_ms, DATA, plain))

    def on_message_complete(self) -> None:
        # After 100 Continue and the like, the real response is still to come.
        if self._parser.get_status_code() >= 200:
            self._end("")

    def _has_room_for(self, data: bytes) -> bool:
        self._byte_count += len(data)
        if self._byte_count > self._max_bytes:
            self._end(f"The server sent over {self._max_bytes / 1e6:,.0f} MB, and did not end.")
        return not self.ended.done()

    def _end(self, problem: str) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)
