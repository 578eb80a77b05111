"""One connection of the application's, and the one to the server that carries its requests.

Bytes are passed on first, and only then looked at. A response passes exactly as it came. A request
keeps its body, and its head changes only where it names the server.
"""

import asyncio
import json
from collections import deque
from http import HTTPStatus
from typing import Any, Protocol, cast

import httptools

from decodescope.backends.proxy.messages import ENCODING, HUNG_UP, MAX_BODY_BYTES, REQUEST, Upstream
from decodescope.backends.server.link.exchange import connect, why_not_connected
from decodescope.backends.server.link.messages import DATA, END, STATUS, Event
from decodescope.protocols.known import protocol_at

_MAX_HEAD_BYTES, _CLOSING_MS = 1_000_000, 200
_OF_AN_UPGRADE = (b"upgrade", b"connection", b"http2-settings")


class Shared(Protocol):
    upstream: Upstream
    events: list[Event]
    recorded: int
    others: int

    def now_ms(self) -> float: ...
    def is_named_by(self, host: bytes) -> bool: ...


class _Passage:
    """A request, and how far its response has come."""

    def __init__(self, method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        self.method, self.headers = method, headers
        self.path, _, self.query = target.decode("latin-1").partition("?")
        self.is_chunked = any(name.lower() == b"transfer-encoding" for name, _ in headers)
        self.asks_to_generate = method == b"POST" and bool(protocol_at(self.path))
        # As it goes to the server, of which so many parts have gone. It may have to go again.
        self.parts: list[bytes] = []
        self.sent = 0
        self.body: list[bytes] = []
        self.size = 0
        # Its number in the log, once it is there.
        self.number: int | None = None
        self.is_complete = self.has_response = self.is_answered = False


class Client(asyncio.Protocol):
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target, self._headers, self._head_bytes = b"", list[tuple[bytes, bytes]](), 0
        # The oldest is the server's to answer. Any others were sent ahead.
        self.passages: deque[_Passage] = deque()
        self._reading: _Passage | None = None
        self._server: _Server | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._is_tunnel = self._is_refused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    @property
    def is_listening(self) -> bool:
        return not (self._is_refused or self.transport.is_closing())

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if self._is_tunnel:
            self._add(data)
        else:
            self._parse(data)
        self._forward()

    def connection_lost(self, error: Exception | None) -> None:
        """The server must see that too, so that it stops generating."""
        if self.passages:
            self.log(self.passages[0], HUNG_UP, None)
        self.passages.clear()
        if self._connecting:
            self._connecting.cancel()
        if self._server:
            self._server.transport.abort()
        # Each refers back to this, and a cycle would wait for the garbage collector.
        self._parser = self._server = self._connecting = None

    def pause_writing(self) -> None:
        if self._server:
            self._server.transport.pause_reading()

    def resume_writing(self) -> None:
        if self._server:
            self._server.transport.resume_reading()

    def log(self, passage: _Passage, kind: int, value: Any) -> None:
        """A response may begin before its request has ended, and the request is logged first."""
        shared = self.shared
        if not passage.asks_to_generate:
            return
        if passage.number is None:
            passage.number, shared.recorded = shared.recorded, shared.recorded + 1
            body = b"".join(passage.body) if passage.size <= MAX_BODY_BYTES else None
            request = passage.path, passage.query, passage.headers, body
            shared.events.append((passage.number, shared.now_ms(), REQUEST, request))
        if kind != REQUEST:
            shared.events.append((passage.number, shared.now_ms(), kind, value))

    # The parser calls these.

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._reading:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        hosts = [value for name, value in self._headers if name.lower() == b"host"]
        if len(hosts) != 1 or not self.shared.is_named_by(hosts[0]):
            self._refuse(HTTPStatus.FORBIDDEN, "decodescope answers only under its own address.")
        elif not self._target.startswith(b"/"):
            self._refuse(
                HTTPStatus.FORBIDDEN, "decodescope forwards only to the server it was given."
            )
        elif not self._offers_another_http():
            self._reading = _Passage(self._parser.get_method(), self._target, self._headers)
            self._reading.parts.append(self._head_for_the_server(self._reading))
            self.passages.append(self._reading)
            self.shared.others += not self._reading.asks_to_generate
            self._target, self._headers, self._head_bytes = b"", [], 0

    def on_body(self, body: bytes) -> None:
        if passage := self._reading:
            self._add(b"%x\r\n%b\r\n" % (len(body), body) if passage.is_chunked else body)
            if passage.asks_to_generate and passage.size <= MAX_BODY_BYTES:
                passage.body.append(body)

    def on_message_complete(self) -> None:
        if (passage := self._reading) and not self._parser.should_upgrade():
            if passage.is_chunked:
                self._add(b"0\r\n\r\n")
            passage.is_complete, self._reading = True, None

    def _parse(self, data: bytes) -> None:
        self._head_bytes += 0 if self._reading else len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(HTTPStatus.BAD_REQUEST, "decodescope takes plain HTTP/1.1, with no TLS.")
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too long.")

    def _offers_another_http(self) -> bool:
        offers = (value.lower() for name, value in self._headers if name.lower() == b"upgrade")
        return bool(self._parser.should_upgrade()) and b"websocket" not in offers

    def _upgrade(self, rest: bytes) -> None:
        """A WebSocket's bytes pass unread. Java offers HTTP/2, which a server may decline."""
        if self._reading:
            self._is_tunnel = True
            self._add(rest)
        elif not self._is_refused:
            plain = [pair for pair in self._headers if pair[0].lower() not in _OF_AN_UPGRADE]
            head = _head(self._parser.get_method(), self._target, b"1.1", plain)
            self._parser, self._target, self._headers = httptools.HttpRequestParser(self), b"", []
            self._parse(head + rest)

    def _head_for_the_server(self, passage: _Passage) -> bytes:
        upstream, path = self.shared.upstream, passage.path
        is_under_v1 = path == "/v1" or path.startswith("/v1/")
        path = upstream.api + path[3:] if is_under_v1 else upstream.root + path
        query = "&".join(filter(None, (passage.query, upstream.query)))
        ours = {b"Host": upstream.host.encode()}
        if upstream.authorization:
            ours[b"Authorization"] = upstream.authorization.encode()
        theirs = [pair for pair in passage.headers if pair[0].title() not in ours]
        target = (f"{path}?{query}" if query else path).encode("latin-1")
        version = self._parser.get_http_version().encode()
        return _head(passage.method, target, version, [*ours.items(), *theirs])

    def _add(self, data: bytes) -> None:
        assert self._reading
        self._reading.parts.append(data)
        self._reading.size += len(data)

    def _forward(self) -> None:
        if not self.passages or not self.is_listening:
            return
        passage = self.passages[0]
        if self._server:
            self._server.carry(passage)
        elif not self._connecting:
            self._connecting = asyncio.create_task(self._connect())
        if passage.is_complete:
            self.log(passage, REQUEST, None)
        if not self._server and passage.size > MAX_BODY_BYTES:
            self.transport.pause_reading()

    async def _connect(self) -> None:
        try:
            await connect(self.shared.upstream.endpoint, server := _Server(self))
        except OSError as error:
            self._fail(why_not_connected(error))
            return
        self._server, self._connecting = server, None
        self.transport.resume_reading()
        if server.transport.is_closing():
            self.lose(server)
        self._forward()

    def answered(self, passage: _Passage, stays_open: bool) -> None:
        self.log(passage, END, "")
        passage.is_answered = True
        self.passages.popleft()
        if not stays_open:
            self.passages.clear()
            self.transport.close()
        # If the server has not waited for the rest of the request, it does not get it.
        elif not passage.is_complete and self._server:
            self._server.transport.abort()
            self._server = None
        self._forward()

    def lose(self, server: "_Server") -> None:
        if server is not self._server:
            return
        self._server = None
        self.transport.resume_reading()
        if not self.passages:
            return
        passage = self.passages[0]
        if passage.has_response:
            # A response with no stated length ends so. Any other is cut short here as it was there.
            self.answered(passage, stays_open=False)
        elif server.has_just_been_reused and passage.size <= MAX_BODY_BYTES:
            # llama-server closes a connection that it has promised to keep.
            passage.sent = 0
            self._forward()
        else:
            self._fail("The server hung up without an answer.")

    def _fail(self, problem: str) -> None:
        if self.passages:
            self.log(self.passages[0], END, problem)
        self.passages.clear()
        self._refuse(HTTPStatus.BAD_GATEWAY, f"decodescope cannot reach the server. {problem}")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """What is left of the request is read, since a reset could overtake the answer."""
        if not self.is_listening:
            return
        self._is_refused = True
        body = json.dumps({"error": {"message": message, "code": status.value}}).encode()
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.write_eof()
        self.transport.resume_reading()
        asyncio.get_running_loop().call_later(5, self.transport.close)


class _Server(asyncio.Protocol):
    def __init__(self, client: Client) -> None:
        self._client, self._events = client, client.shared.events
        self._passage: _Passage | None = None
        self._parser: Any = None
        self._arrived_ms, self._stays_open = 0.0, True
        self._has_answered, self._carried_ms = False, 0.0

    @property
    def has_just_been_reused(self) -> bool:
        """If it closes later, the server may have worked on the request, and must not again."""
        return self._has_answered and self._client.shared.now_ms() - self._carried_ms < _CLOSING_MS

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def carry(self, passage: _Passage) -> None:
        if passage is not self._passage:
            self._passage, self._parser = passage, httptools.HttpResponseParser(self)
            self._carried_ms = self._client.shared.now_ms()
        if not self.transport.is_closing():
            self.transport.writelines(passage.parts[passage.sent :])
        if passage.size > MAX_BODY_BYTES:
            passage.parts.clear()
        passage.sent = len(passage.parts)

    def data_received(self, data: bytes) -> None:
        self._arrived_ms, passage = self._client.shared.now_ms(), self._passage
        if not passage or passage.is_answered or not self._client.is_listening:
            self.transport.abort()
            return
        self._client.transport.write(data)
        passage.has_response = True
        if self._parser:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                # The rest passes unread, until one side closes.
                self._parser = None

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None
        self._client.lose(self)

    def pause_writing(self) -> None:
        self._client.transport.pause_reading()

    def resume_writing(self) -> None:
        self._client.transport.resume_reading()

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._passage and name.lower() == b"content-encoding":
            self._client.log(self._passage, ENCODING, value.lower())

    def on_headers_complete(self) -> None:
        assert self._passage
        self._stays_open = self._parser.should_keep_alive()
        if (status := self._parser.get_status_code()) >= HTTPStatus.OK:
            self._client.log(self._passage, STATUS, status)
            if self._passage.method == b"HEAD":
                self._end()

    def on_body(self, body: bytes) -> None:
        if self._passage and self._passage.number is not None:
            self._events.append((self._passage.number, self._arrived_ms, DATA, body))

    def on_message_complete(self) -> None:
        # After 100 Continue and the like, the real response is still to come.
        if self._parser.get_status_code() >= HTTPStatus.OK:
            self._end()

    def _end(self) -> None:
        if self._passage and self._passage.has_response and not self._passage.is_answered:
            self._has_answered = True
            self._client.answered(self._passage, self._stays_open)


def _head(
    method: bytes, target: bytes, version: bytes, headers: list[tuple[bytes, bytes]]
) -> bytes:
    lines = [b"%b %b HTTP/%b" % (method, target, version), *map(b": ".join, headers)]
    return b"\r\n".join([*lines, b"", b""])
