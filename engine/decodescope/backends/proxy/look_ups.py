"""Asks the server what an application's requests do not say, on connections of our own."""

import re
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any

from decodescope.backends.server.bodies import to_be_rendered
from decodescope.backends.server.dialects.dialect import Ask, Dialect, ListedModel, Rendering
from decodescope.backends.server.dialects.recognition import Recognised, model_or_any, recognise
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.link import Link
from decodescope.backends.server.link.replies import Reply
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
# A request is often followed at once by another, so Ollama is left alone for so long.
_PAUSE_SECONDS = 0.5
_UNLOADS_AT_ONCE = re.compile(r"[0.]+[a-z]*")


class _OvertakenError(Exception):
    """The application may have sent a request since the rendering began."""


class LookUps:
    """Which server it is, and how it renders each prompt.

    Rendering takes the server's time, so it waits until no request is under way.

    Ollama renders with the loaded model, and loads it anew for other options. So once the
    application has used two sets of those, the renderings wait for the recording's end.
    """

    def __init__(self, url: str) -> None:
        self._url, self._key = url, ""
        self._link, self._render_link = Link(Address(url)), Link(Address(url))
        self._closed = Event()
        self._server: Recognised | None = None
        self._next_try = 0.0
        self._dialects: dict[str, Dialect] = {}
        # Shared with the thread that renders.
        self._waiting: deque[Stream] = deque()
        self._waiting_bytes, self._lock = 0, threading.Lock()
        self._rendered: deque[tuple[int, Rendering]] = deque()
        self._is_rendering = self._is_server_busy = self._is_finishing = False
        self._begun, self._pause_ends, self._has_news = 0, 0.0, Event()
        self._latest_load: Body = {}
        self._has_load_changed = False
        # Each model's latest.
        self._keep_alives: dict[str, Any] = {}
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

    def note_request(self, body: Body) -> None:
        """As it begins, and also if it only loads or unloads a model."""
        load = ollamas_load_options(body)
        with self._lock:
            self._has_load_changed |= self._begun > 0 and load != self._latest_load
            self._latest_load, self._is_server_busy = load, True
            self._keep_alives[_model_in(body)] = body.get("keep_alive")
            self._begun += 1

    def note_batch(self, is_server_busy: bool) -> None:
        """Once all its requests have been noted."""
        if self._is_server_busy:
            self._pause_ends = time.monotonic() + _PAUSE_SECONDS
        self._is_server_busy = is_server_busy
        self._has_news.set()

    def ask_to_render(self, stream: Stream) -> None:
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
        self._is_finishing, deadline = True, time.monotonic() + _RENDER_SECONDS
        self._has_news.set()
        while (self._waiting or self._is_rendering) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _keep_rendering(self) -> None:
        while not self._closed.is_set():
            with self._lock:
                stream = self._waiting[0] if self._waiting else None
                if is_due := bool(stream and self._is_time_for(stream)):
                    self._is_rendering = True
                    self._waiting_bytes -= _size(self._waiting.popleft())
                begun = self._begun
            if not stream or not is_due:
                self._closed.wait(0.05)
                continue
            try:
                with suppress(DecodescopeError, StoppedError, ValueError):
                    self._render(stream, begun)
            except _OvertakenError:
                with self._lock:
                    self._waiting.appendleft(stream)
                    self._waiting_bytes += _size(stream)
            self._is_rendering = False

    def _is_time_for(self, stream: Stream) -> bool:
        may_reload = stream.dialect.kind == "ollama" and (
            self._has_load_changed or time.monotonic() < self._pause_ends
        )
        return self._is_finishing or not (self._is_server_busy or may_reload)

    def _render(self, stream: Stream, begun: int) -> None:
        ask = ask_for_it = partial(
            self._render_link.ask, stop=self._closed, seconds=_RENDER_SECONDS
        )
        protocol, body = to_be_rendered(stream.dialect, stream.request, stream.body)
        if stream.dialect.kind == "ollama":
            sent = as_object(stream.body) or {}
            keep_alive = self._keep_alives.get(_model_in(sent))
            is_unloading = _UNLOADS_AT_ONCE.fullmatch(str(keep_alive))
            if is_unloading or ollamas_load_options(sent) != self._latest_load:
                # To render it, Ollama would load the model anew.
                return
            body = body | {"keep_alive": keep_alive}
            ask_for_it = partial(self._ask_unless_overtaken, ask, begun)
        if rendering := stream.dialect.render(ask_for_it, protocol, body):
            mark = self._foreign_mark(ask, stream, rendering.text)
            self._rendered.append((stream.number, rendering._replace(foreign_mark=mark)))

    def _ask_unless_overtaken(
        self, ask: Ask, begun: int, path: str, body: Body | None = None
    ) -> Reply:
        """We hear of requests only in batches, so a POST goes right after the next one."""
        if body:
            self._has_news.clear()
            is_up_to_date = self._is_finishing or self._has_news.wait(_PAUSE_SECONDS)
            if not is_up_to_date or self._begun != begun:
                raise _OvertakenError
        return ask(path, body)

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


def _model_in(body: Body) -> str:
    return str(body.get("model")).lower().removesuffix(":latest")


def _size(stream: Stream) -> int:
    return 3 * len(stream.body) + 2 * len(stream.raw_reply) + _BYTES_A_REQUEST
