"""Turns what the relay overheard into a session's rows."""

import zlib
from contextlib import suppress
from functools import lru_cache
from threading import Event
from typing import Any

import msgspec
import numpy as np

from decodescope.backends.proxy.credentials import take_credentials
from decodescope.backends.proxy.look_ups import LookUps
from decodescope.backends.proxy.messages import HUNG_UP, MAX_BODY_BYTES, REQUEST, Overheard
from decodescope.backends.proxy.overheard import OverheardStream
from decodescope.backends.proxy.parents import Parents
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.exchange import Inflater
from decodescope.backends.server.link.messages import END, SENT
from decodescope.backends.server.link.redaction import Redactor
from decodescope.backends.server.recorder import StreamRecorder
from decodescope.backends.server.streams import Update
from decodescope.protocols.known import protocol_at
from decodescope.protocols.protocol import Body, Protocol, as_object
from decodescope.session.records import Rows, Table, partial_rows
from decodescope.session.request_records import prompt_columns
from decodescope.session.texts import TextWriter
from decodescope.session.without_text import prompt_without_text, rows_without_text
from decodescope.spec.groups.prompts import Prompt, Recorded
from decodescope.spec.own_settings import SEED_KEY, with_own
from decodescope.spec.recorded import WITH_OWN_GRAMMARS, read_recorded

_WHAT_TO_GO_ON_FROM = (
    *("messages", "prompt", "input", "input_prefix", "input_suffix"),
    "previous_response_id",
)
_redactor = lru_cache(32)(Redactor)


class Traffic:
    """Reads each request as it arrives, finds its parent, and follows its response."""

    def __init__(self, address: Address, look_ups: LookUps, keeps_text: bool) -> None:
        self._address, self._look_ups, self._keeps_text = address, look_ups, keeps_text
        self.recorder, self._parents = StreamRecorder(), Parents()
        self._prompt_texts = self.recorder.texts if keeps_text else TextWriter()
        # By the relay's number.
        self._open: dict[int, OverheardStream] = {}
        self._new_requests: list[Table] = []
        self._zero_ms: float | None = None
        self.count = self.unread = self.others = 0
        # Of the first request that names one.
        self.model: str | None = None
        self.has_grammar = False

    @property
    def under_way(self) -> int:
        return len(self._open)

    def rows(self, batch: Overheard) -> list[Rows]:
        update = Update(batch.now_ms, batch.lag_ms, [], [], [])
        if batch.follows_a_gap:
            self._give_up_all(update, "unread", "The recording fell behind, and lost its end.")
        for call, time_ms, kind, value in batch.events:
            if kind == REQUEST:
                self._begin(call, time_ms, value, update)
            elif stream := self._open.get(call):
                was_over = stream.is_over
                stream.take(time_ms, kind, value)
                if stream.is_over and not was_over:
                    self._note_answer(stream)
                if kind in (END, HUNG_UP):
                    update.ended.append(self._open.pop(call))
        if batch.is_last:
            self._give_up_all(update, "cancelled", "The recording ended before the reply did.")
        self._look_ups.note_batch(is_server_busy=bool(self._open))
        if not batch.events and not update.ended:
            return self.renderings()
        requests = {"requests": np.concatenate(self._new_requests)} if self._new_requests else {}
        self._new_requests.clear()
        found = [requests | self.recorder.rows(update, []), self._endings(update)]
        if not self._keeps_text:
            found = list(map(rows_without_text, found))
            found[0] |= self._prompt_texts.new_rows()
        return found + self.renderings()

    def _begin(self, call: int, time_ms: float, overheard: Any, update: Update) -> None:
        path, query, headers, data = overheard
        body = as_object(plain := _plain(data or b"", headers))
        if in_body := take_credentials(body or {}):
            plain = msgspec.json.encode(body)
        secrets, protocol = self._address.secrets_of(query, headers, in_body), protocol_at(path)
        assert protocol
        redactor = _redactor(secrets.values, secrets.keys)
        if (data := redactor.in_body(plain)) != plain:
            body = as_object(data)
        self._look_ups.note_request(body or {})
        # Such as one that only has Ollama load a model.
        if body is not None and not any(map(body.get, _WHAT_TO_GO_ON_FROM)):
            self.others += 1
            return
        number, self.count = self.count, self.count + 1
        self._zero_ms = time_ms if self._zero_ms is None else self._zero_ms
        prompt = self._prompt(
            number, protocol, redactor.in_body(path.encode()).decode(), body or {}, time_ms
        )
        model = str((body or {}).get("model") or "")
        self.model = self.model or model[:200] or None
        self.has_grammar |= "grammar.text" in prompt.settings
        self._new_requests.append(self._record(number, protocol, prompt))

        request = Request(with_own(WITH_OWN_GRAMMARS, prompt.settings), prompt, None)
        dialect = self._look_ups.dialect_for(model, secrets.api_key)
        stream = OverheardStream(
            number, request, dialect, redactor, self.recorder.deliveries.append
        )
        stream.body, self._open[call] = data, stream
        stream.take(time_ms, SENT, time_ms)
        update.sent.append(stream)

    def _prompt(
        self, number: int, protocol: Protocol, path: str, body: Body, time_ms: float
    ) -> Prompt:
        prompt = read_recorded(protocol, body)
        parent = self._parents.parent_of(number, prompt, body.get("previous_response_id"))
        facts: dict[str, Any] = {
            "is_streamed": protocol.streams_unasked
            if body.get("stream") is None
            else bool(body["stream"]),
            "turns_back": 0 if parent is None else number - parent,
        }
        try:
            recorded = Recorded(route=path.rstrip("/"), **facts)
        except ValueError:
            recorded = Recorded(route=protocol.usual_route, **facts)
        when = time_ms - (self._zero_ms or 0)
        return prompt.model_copy(update={"recorded": recorded, "timestamp_ms": when})

    def _record(self, number: int, protocol: Protocol, prompt: Prompt) -> Table:
        saved = prompt if self._keeps_text else prompt_without_text(prompt)
        return partial_rows(
            "requests",
            seed=prompt.settings.get(SEED_KEY, 0),
            is_unseeded=SEED_KEY not in prompt.settings,
            prompt_start=0,
            due_ms=prompt.timestamp_ms,
            parent=number - prompt.turns_back if prompt.turns_back else -1,
            protocol=protocol.name,
            **prompt_columns(saved, self._prompt_texts),
        )

    def _note_answer(self, stream: OverheardStream) -> None:
        """At once, since the next turn may come before the response's last bytes."""
        answer = stream.answer.decode(errors="replace")
        self._parents.answered(stream.number, answer, stream.reply_id)

    def _give_up_all(self, update: Update, reason: str, problem: str) -> None:
        for stream in self._open.values():
            if not stream.is_over:
                stream.give_up(update.now_ms, reason, problem)
                self._note_answer(stream)
        update.ended.extend(self._open.values())
        self._open.clear()

    def _endings(self, update: Update) -> Rows:
        for stream in update.ended:
            assert isinstance(stream, OverheardStream)
            self.unread += stream.finish_reason == "unread"
            if self._keeps_text:
                stream.keep_raw_reply()
                self._look_ups.ask_to_render(stream)
        return self.recorder.endings(update.ended, Event()) if update.ended else {}

    def renderings(self) -> list[Rows]:
        found = self._look_ups.take_renderings()
        return [self.recorder.renderings(found)] if found else []


def _plain(data: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
    encodings = (value.lower() for name, value in headers if name.lower() == b"content-encoding")
    if next(encodings, None) in Inflater.ENCODINGS:
        with suppress(zlib.error):
            return next(Inflater().inflate(data, MAX_BODY_BYTES), b"")
    return data
