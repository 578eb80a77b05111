"""Sends a list of requests, and follows their streams to their ends."""

import secrets
from collections.abc import Callable, Generator
from contextlib import closing
from threading import Event
from typing import NamedTuple

import msgspec

from decodescope.backends.server.as_written import encode_as_written
from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link import messages
from decodescope.backends.server.link.link import MAX_REPLY_BYTES, Link, Reply
from decodescope.backends.server.link.messages import END, SENT, Call
from decodescope.backends.server.stream import Delivery, Stream

_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 4096, 256


class Update(NamedTuple):
    """What happened in the last twentieth of a second."""

    now_ms: float
    lag_ms: float
    sent: list[Stream]
    ended: list[Stream]
    # The answers of /metrics, each with its time.
    polled: list[tuple[float, Reply]]


class Streams:
    def __init__(self, link: Link, dialect: Dialect, requests: list[Request]) -> None:
        """A request that the server cannot take is refused here, before any is sent."""
        self._link, self._dialect, self._requests = link, dialect, requests
        self._calls = list(map(self._call, requests))
        # The request that each call makes. One that only clears the cache makes none.
        self._numbers: list[int | None] = list(range(len(requests)))
        # These are by the call's number.
        self._open: dict[int, Stream] = {}
        self._cancelled: set[int] = set()
        self._others: dict[int, tuple[float, Reply]] = {}

    def clear_the_cache_between(self) -> None:
        calls, self._calls, self._numbers = self._calls, self._calls[:1], [0]
        for number, call in enumerate(calls[1:], 1):
            clearer = self._dialect.cache_clearer(self._requests[number].spec, secrets.token_hex())
            assert clearer
            self._calls += [Call(self._http(*clearer), MAX_REPLY_BYTES), call]
            self._numbers += [None, number]

    def follow(
        self,
        arrivals: int | list[float],
        stop: Event,
        deliver: Callable[[Delivery], None] = lambda delivery: None,
        polls_metrics: bool = False,
    ) -> Generator[Update]:
        """`arrivals` is a concurrency, or each request's time. A stop leaves streams unended."""
        link, dialect, poll = self._link, self._dialect, None
        if polls_metrics:
            poll = Call(link.address.request(dialect.metrics_route()), MAX_REPLY_BYTES)
        if isinstance(arrivals, list):
            for call, due_ms in zip(self._calls, arrivals, strict=True):
                call.due_ms = due_ms
        concurrency = arrivals if isinstance(arrivals, int) else None
        with closing(link.stream(self._calls, concurrency, stop, poll)) as batches:
            for batch in batches:
                update = Update(batch.now_ms, batch.lag_ms, [], [], [])
                for event in batch.events:
                    self._take(event, update, deliver)
                self._give_up(batch.now_ms, update)
                yield update

    def _take(
        self, event: messages.Event, update: Update, deliver: Callable[[Delivery], None]
    ) -> None:
        call, time_ms, kind, value = event
        if not (stream := self._open.get(call)):
            if call < 0 or (number := self._numbers[call]) is None:
                self._others.setdefault(call, (time_ms, Reply()))[1].take(kind, value)
                if kind == END and (answer := self._others.pop(call)) and call < 0:
                    update.polled.append(answer)
                return
            if call in self._cancelled:
                return
            stream = Stream(number, self._requests[number], self._dialect, self._link, deliver)
            self._open[call] = stream
        stream.take(time_ms, kind, value)
        if kind == SENT:
            update.sent.append(stream)
        elif kind == END:
            update.ended.append(self._open.pop(call))

    def _give_up(self, now_ms: float, update: Update) -> None:
        """Closes the connections that have nothing more to give."""
        seconds = self._requests[0].spec.timeout
        too_long_ago_ms = now_ms - 1000 * seconds
        for call, stream in list(self._open.items()):
            if stream.heard_ms < too_long_ago_ms:
                problem = f"The request timed out, with no token for {seconds:g} s. See --timeout."
                stream.close(now_ms, problem)
            if stream.is_over:
                self._link.cancel(call)
                self._cancelled.add(call)
                update.ended.append(self._open.pop(call))
        for call, (since_ms, _) in self._others.items():
            if call >= 0 and since_ms < too_long_ago_ms:
                self._link.cancel(call)

    def _call(self, request: Request) -> Call:
        http = self._http(*encode_as_written(self._dialect, request))
        bytes_each = _BYTES_A_TOKEN + _BYTES_A_LOGPROB * request.top_logprobs
        # Some servers repeat the prompt at the end.
        return Call(http, MAX_REPLY_BYTES + 4 * len(http) + bytes_each * request.spec.max_tokens)

    def _http(self, path: str, body: object) -> bytes:
        return self._link.address.request(path, msgspec.json.encode(body))
