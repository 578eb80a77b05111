"""Asks the server what an application's requests do not say, on connections of our own."""

import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from threading import Event

from decodescope.backends.server.bodies import to_be_rendered
from decodescope.backends.server.dialects.dialect import Ask, Dialect, ListedModel, Rendering
from decodescope.backends.server.dialects.recognition import Recognised, model_or_any, recognise
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.link import Link
from decodescope.backends.server.stream import Stream
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.protocols.protocol import Body, as_object
from decodescope.spec.recorded import RECORDING_SPEC
from decodescope.stacks.request_fields import ollamas_load_options

_SECONDS, _RETRY_SECONDS, _RENDER_SECONDS = 3, 5, 10
_MOST_MODELS = 16
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>")
# Past this, the oldest requests go without their renderings.
_MOST_WAITING_BYTES, _BYTES_A_REQUEST = 200_000_000, 50_000


class LookUps:
    """Which server it is, and how it renders each prompt.

    Rendering takes the server's time, so it waits until no request is under way.
    """

    def __init__(self, url: str) -> None:
        self._url, self._key = url, ""
        self._link, self._render_link = Link(Address(url)), Link(Address(url))
        self._closed = Event()
        self._server: Recognised | None = None
        self._next_try = 0.0
        self._dialects: dict[str, Dialect] = {}
        self.is_server_busy = False
        # Shared with the thread that renders.
        self._waiting: deque[Stream] = deque()
        self._waiting_bytes, self._lock = 0, threading.Lock()
        self._rendered: deque[tuple[int, Rendering]] = deque()
        self._is_rendering = False
        self._latest_load: Body = {}
        self._is_foreign: dict[tuple[str, str], bool] = {}
        self._thread = threading.Thread(target=self._keep_rendering, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._link.close()
        self._render_link.close()

    def dialect_for(self, model: str, key: str = "") -> Dialect:
        """That of an unknown server while the server is down, or wants a key that we lack."""
        if key != self._key and key and not self._server:
            self._key, self._next_try = key, 0
            with suppress(DecodescopeError):
                self._link.address = self._render_link.address = Address(self._url, key)
        ask = partial(self._link.ask, stop=self._closed, seconds=_SECONDS)
        if not self._server and time.monotonic() >= self._next_try:
            with suppress(DecodescopeError):
                self._server = found if not (found := recognise(self._link, ask)).problem else None
            self._next_try = time.monotonic() + _RETRY_SECONDS
        if not self._server:
            return Dialect(self._link.address, ListedModel(model), RECORDING_SPEC)
        if not (dialect := self._dialects.get(model)):
            listed = model_or_any(self._server, model)
            dialect = self._server.dialect(self._link.address, listed, RECORDING_SPEC)
            if len(self._dialects) < _MOST_MODELS:
                dialect.read_facts(ask)
                self._dialects[model] = dialect
        return dialect

    def ask_to_render(self, stream: Stream) -> None:
        if stream.dialect.kind == "ollama":
            self._latest_load = _load_options(stream)
        if (
            stream.finish_reason in ("error", "unread")
            or type(stream.dialect).render is Dialect.render
        ):
            return
        with self._lock:
            self._waiting.append(stream)
            self._waiting_bytes += _size(stream)
            while self._waiting_bytes > _MOST_WAITING_BYTES:
                self._waiting_bytes -= _size(self._waiting.popleft())

    def take_renderings(self) -> list[tuple[int, Rendering]]:
        return [self._rendered.popleft() for _ in range(len(self._rendered))]

    def finish(self) -> None:
        """Gives the renderings that are still waiting some seconds."""
        self.is_server_busy, deadline = False, time.monotonic() + _RENDER_SECONDS
        while (self._waiting or self._is_rendering) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _keep_rendering(self) -> None:
        ask = partial(self._render_link.ask, stop=self._closed, seconds=_RENDER_SECONDS)
        while not self._closed.wait(0 if self._waiting and not self.is_server_busy else 0.05):
            with self._lock:
                if self.is_server_busy or not self._waiting:
                    continue
                self._is_rendering, stream = True, self._waiting.popleft()
                self._waiting_bytes -= _size(stream)
            if stream.dialect.kind == "ollama" and _load_options(stream) != self._latest_load:
                # To render it, Ollama would load the model anew.
                self._is_rendering = False
                continue
            with suppress(DecodescopeError, StoppedError, ValueError):
                protocol, body = to_be_rendered(stream.dialect, stream.request, stream.body)
                if rendering := stream.dialect.render(ask, protocol, body):
                    mark = self._foreign_mark(ask, stream, rendering.text)
                    self._rendered.append((stream.number, rendering._replace(foreign_mark=mark)))
            self._is_rendering = False

    def _foreign_mark(self, ask: Ask, stream: Stream, text: str) -> str:
        """One that the template wrote, and not the application."""
        marks = (mark for mark in _TURN_ENDS if mark in text)
        if not (
            mark := next((one for one in marks if one.strip("<|>").encode() not in stream.body), "")
        ):
            return ""
        if (key := (stream.dialect.model.id, mark)) not in self._is_foreign:
            self._is_foreign[key] = stream.dialect.lacks_token(ask, mark)
        return mark if self._is_foreign[key] else ""


def _load_options(stream: Stream) -> Body:
    return ollamas_load_options(as_object(stream.body) or {})


def _size(stream: Stream) -> int:
    return 3 * len(stream.body) + 2 * len(stream.raw_reply) + _BYTES_A_REQUEST
