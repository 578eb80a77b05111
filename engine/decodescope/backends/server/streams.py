"""Sends a list of requests, and follows their streams to their ends."""

import secrets
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import NamedTuple

import msgspec

from decodescope.backends.server.bodies import write_again, write_request
from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link import messages
from decodescope.backends.server.link.link import MAX_REPLY_BYTES, Link
from decodescope.backends.server.link.messages import END, SENT, Call, NextTurn
from decodescope.backends.server.link.replies import Reply
from decodescope.backends.server.stream import Delivery, Stream
from decodescope.spec.groups.prompts import Turn, why_no_next_turn

_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 4096, 256


class Update(NamedTuple):
    """What happened in the last twentieth of a second."""

    now_ms: float
    lag_ms: float | None
    sent: list[Stream]
    ended: list[Stream]
    # The answers of /metrics, each with its time.
    polled: list[tuple[float, Reply]]


def _ignore(delivery: Delivery) -> None:
    pass


class Streams:
    """Sends requests through the stamping process, and hands its events to each one's `Stream`.

    The first turns of all conversations go to that process at once. A later turn is written when
    the one before it has been answered.
    """

    def __init__(self, link: Link, dialect: Dialect, requests: list[Request]) -> None:
        """A request that the server cannot take is refused here, before any is sent."""
        self._link, self._dialect, self._requests = link, dialect, list(requests)
        calls = list(map(self._call, range(len(requests))))
        # The request that each call makes. One that only clears the cache makes none.
        self._numbers: list[int | None] = [
            number for number, request in enumerate(requests) if not request.awaits_an_answer
        ]
        self._calls = [
            call for call, one in zip(calls, requests, strict=True) if not one.awaits_an_answer
        ]
        # These are by the call's number.
        self._open: dict[int, Stream] = {}
        self._later_calls: dict[int, Call] = {}
        self._cancelled: set[int] = set()
        self._others: dict[int, tuple[float, Reply]] = {}

    def clear_the_cache_between(self) -> None:
        """Between conversations, and not between their turns."""
        later = list(zip(self._numbers, self._calls, strict=True))[1:]
        del self._numbers[1:], self._calls[1:]
        for number, call in later:
            clearer = self._dialect.cache_clearer(self._requests[0].spec, secrets.token_hex())
            assert clearer
            self._calls += [Call(self._http(*clearer), MAX_REPLY_BYTES), call]
            self._numbers += [None, number]

    def follow(
        self,
        arrivals: int | list[float],
        stop: Event,
        deliver: Callable[[Delivery], None] = _ignore,
        polls_metrics: bool = False,
    ) -> Generator[Update]:
        """`arrivals` is a concurrency, or each request's time. A stop leaves streams unended."""
        link, dialect, poll = self._link, self._dialect, None
        if polls_metrics:
            poll = Call(link.address.request(dialect.metrics_route()), MAX_REPLY_BYTES)
        if isinstance(arrivals, list):
            for call, number in zip(self._calls, self._numbers, strict=True):
                call.due_ms = arrivals[number or 0]
        concurrency = arrivals if isinstance(arrivals, int) else None
        with closing(link.stream(self._calls, concurrency, stop, poll)) as batches:
            update = Update(0, None, [], [], [])
            for batch in batches:
                update = update._replace(now_ms=batch.now_ms, lag_ms=batch.lag_ms)
                for event in batch.events:
                    self._take(event, update, deliver)
                # Between ticks only next turns are sent, so that saving does not delay them.
                if batch.lag_ms is not None:
                    self._give_up(batch.now_ms, update)
                    yield update
                    update = Update(0, None, [], [], [])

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
            stream = Stream(
                number, self._requests[number], self._dialect, self._link.address.redactor, deliver
            )
            self._open[call] = stream
            sent = self._later_calls.pop(call, None) or self._calls[call]
            stream.body = sent.request.partition(b"\r\n\r\n")[2]
        stream.take(time_ms, kind, value)
        if kind == SENT:
            update.sent.append(stream)
        elif kind == END:
            self._end(call, update)

    def _end(self, call: int, update: Update) -> None:
        update.ended.append(stream := self._open.pop(call))
        if not self._is_continued(number := stream.number):
            return
        if problem := why_no_next_turn(bool(stream.problem), stream.calls_a_tool):
            self._link.continue_with(NextTurn(call, -1, None))
            while self._is_continued(number):
                number += 1
                unsent = Stream(
                    number,
                    self._requests[number],
                    self._dialect,
                    self._link.address.redactor,
                    _ignore,
                )
                unsent.close(stream.ended_ms, problem)
                update.ended.append(unsent)
            return
        answer = Turn(role="assistant", content=stream.answer.decode(errors="replace"))
        request = replace(self._requests[number + 1], history=(*stream.request.turns, answer))
        self._requests[number + 1] = request
        turn = self._later_calls[len(self._numbers)] = self._call(number + 1)
        turn.due_ms = stream.ended_ms + 1000 * request.spec.think_time
        self._link.continue_with(NextTurn(call, len(self._numbers), turn))
        self._numbers.append(number + 1)

    def _is_continued(self, number: int) -> bool:
        return number + 1 < len(self._requests) and self._requests[number + 1].awaits_an_answer

    def _give_up(self, now_ms: float, update: Update) -> None:
        """Closes the connections that have nothing more to give."""
        seconds = self._requests[0].spec.timeout
        too_long_ago_ms = now_ms - 1000 * seconds
        for call, stream in list(self._open.items()):
            if stream.heard_ms < too_long_ago_ms:
                problem = f"The request timed out, with no token for {seconds:g} s."
                stream.close(now_ms, problem)
            if stream.is_over:
                self._link.cancel(call)
                self._cancelled.add(call)
                self._end(call, update)
        for call, (since_ms, _) in self._others.items():
            if call >= 0 and since_ms < too_long_ago_ms:
                self._link.cancel(call)

    def _call(self, number: int) -> Call:
        request = self._requests[number]
        if request.prompt.recorded:
            http = self._link.address.request(*write_again(self._dialect, request))
        else:
            http = self._http(*write_request(self._dialect, request))
        bytes_each = _BYTES_A_TOKEN + _BYTES_A_LOGPROB * request.top_logprobs
        # Some servers repeat the prompt at the end.
        max_bytes = MAX_REPLY_BYTES + 4 * len(http) + bytes_each * request.spec.max_tokens
        back = (
            request.prompt.turns_back if request.prompt.recorded and not request.top_logprobs else 0
        )
        after = number - back if 0 < back <= number else None
        return Call(http, max_bytes, is_continued=self._is_continued(number), after=after)

    def _http(self, path: str, body: object) -> bytes:
        return self._link.address.request(path, msgspec.json.encode(body))
