"""One request's stream: from its bytes to its tokens, and to how it ended.

A chunk is not a token. Where the server counts as it goes, a chunk has as many tokens as the count
rose by, which all arrived together. Elsewhere it stands for one, until the end gives the count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from decodescope.backends.server.dialects.chunk import Chunk, Logprob, StreamError
from decodescope.backends.server.dialects.dialect import Dialect, ReportedError
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link.link import Link, Reply
from decodescope.backends.server.link.messages import DATA, END, SENT
from decodescope.backends.server.reasoning import Reasoning
from decodescope.session.checks import MAX_PIECE_BYTES, MAX_SERVER_DRAFTS

_MAX_LINE_BYTES = 8_000_000
_MAX_WORDS_BYTES = 65_536
# A stream has a few events beside its tokens, and a proxy may split those.
_SPARE_EVENTS, _EVENTS_A_TOKEN = 256, 2
_SSE_FIELDS = (b":", b"event:", b"id:", b"retry:")


class Delivery(NamedTuple):
    """Tokens that arrived together."""

    request: int
    is_first: bool
    start_ms: float
    end_ms: float
    # Where a chunk's text cannot be split among its tokens, the last one has all of it.
    pieces: list[bytes]
    # Absent unless the server's clock shows each token.
    server_ms: float | None
    drafted: int
    accepted: int


class Stream:
    def __init__(
        self,
        number: int,
        request: Request,
        dialect: Dialect,
        link: Link,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.number, self.request = number, request
        self._dialect, self._link, self._deliver = dialect, link, deliver
        self.arrival_ms = self.sent_ms = self.heard_ms = self.ended_ms = float("nan")
        self.is_over = False
        self.finish_reason: str | None = None
        self.problem = ""
        self.pieces: list[bytes] = []
        # By a token's place in `pieces`.
        self.logprobs: dict[int, Logprob] = {}
        self.token_count: int | None = None
        self.chunks = 0
        self.calls_a_tool = False
        self.figures: dict[str, Any] = {}
        self.reasoning = Reasoning()
        # Its status, and whatever it sent that was no event.
        self._reply = Reply()
        self._line = bytearray()
        self._most_events = _SPARE_EVENTS + _EVENTS_A_TOKEN * request.spec.max_tokens
        self._events = self._delivered = 0
        self._is_counted = False
        # Text that came without a token of its own, and goes with the next.
        self._carried = b""
        self._delivered_ms = self._finish_ms = 0.0
        self._latest = self._before = Chunk()

    @property
    def answer(self) -> bytes:
        return b"".join(self.pieces)[self.reasoning.length :]

    def take(self, time_ms: float, kind: int, value: Any) -> None:
        if self.is_over:
            return
        try:
            if kind == DATA and self._reply.status == 200:
                self._read(value, time_ms)
            elif kind == SENT:
                self.arrival_ms, self.sent_ms = value, time_ms
                self.heard_ms = self._delivered_ms = time_ms
            elif kind == END:
                self._reply.take(kind, value)
                self._read_the_rest(time_ms)
                self.close(time_ms)
            else:
                self._keep(kind, value)
        except StreamError as error:
            self.finish_reason = None
            self.close(time_ms, str(error))

    def close(self, time_ms: float, problem: str = "") -> None:
        """Without a finish reason it has failed, whatever else it said."""
        if self.is_over:
            return
        self.is_over, self.ended_ms = True, time_ms
        self._flush(self.heard_ms)
        if not self.finish_reason:
            self.finish_reason, self.problem = "error", problem or self._explain_end()
        elif self.finish_reason == "stop" and not self.request.stops:
            self.finish_reason = "eos"
        if self._carried or self._lacks_its_last_token():
            self.pieces.append(self._carried)
            self._flush(self._finish_ms or self.heard_ms)
        is_counted = self._is_counted or self._dialect.counts_as_it_goes or not self.pieces
        if self.token_count is None and is_counted:
            self.token_count = len(self.pieces)

    def _keep(self, kind: int, value: Any) -> None:
        if len(self._reply.body) < _MAX_WORDS_BYTES:
            self._reply.take(kind, value)

    def _read(self, data: bytes, time_ms: float) -> None:
        if b"\n" not in data:
            self._line += data
            if len(self._line) > _MAX_LINE_BYTES:
                raise StreamError("The server sent an event that does not end.")
            return
        if self._line:
            data, self._line = bytes(self._line + data), bytearray()
        *lines, rest = data.split(b"\n")
        self._line += rest
        for line in lines:
            if not line or self.is_over:
                continue
            if line.startswith(b"data:"):
                self._read_event(line[5:], time_ms)
            elif line.startswith(b"{"):
                self._read_event(line, time_ms)
            elif not line.startswith(_SSE_FIELDS):
                self._keep(DATA, line.removeprefix(b"error:").strip())

    def _read_the_rest(self, time_ms: float) -> None:
        """A last line may lack its line break, or the stream may have been cut inside it."""
        if self._line.rstrip().endswith((b"}", b"]")) or not self._line.startswith(
            (b"data:", b"{")
        ):
            self._read(b"\n", time_ms)

    def _read_event(self, event: bytes, time_ms: float) -> None:
        self._events += 1
        if self._events > self._most_events:
            raise self._endless()
        try:
            chunk = self._dialect.read(event)
        except ReportedError:
            raise StreamError(
                f"The server reported an error: {self._link.quoted(event)}."
            ) from None
        except (ValueError, RecursionError):
            if event.strip() == b"[DONE]":
                self.close(time_ms)
            elif event.strip():
                words = self._link.quoted(event)
                raise StreamError(f"The server sent a malformed event: {words}.") from None
            return
        self._take_chunk(chunk, time_ms)
        if chunk.is_last:
            self.close(time_ms)

    def _take_chunk(self, chunk: Chunk, time_ms: float) -> None:
        if chunk.figures:
            self.figures |= {
                name: figure for name, figure in chunk.figures.items() if figure is not None
            }
        text = (chunk.reasoning + chunk.text).encode()
        if len(text) + len(self._carried) > MAX_PIECE_BYTES:
            raise self._endless()
        if text and self.reasoning.ended_ms is None:
            self.reasoning.watch(chunk, time_ms)
        self.calls_a_tool |= chunk.calls_a_tool
        if chunk.server_ms is not None:
            self._latest = chunk
        if (count := self._new_tokens(chunk, bool(text))) > 0:
            # A count that follows the finish reason is of a token that came with that.
            self._add_tokens(chunk, self._carried + text, count, self._finish_ms or time_ms)
            self._carried = b""
        else:
            self._carried += text
        if chunk.finish_reason and not self.finish_reason:
            self.finish_reason, self._finish_ms = chunk.finish_reason, time_ms

    def _new_tokens(self, chunk: Chunk, has_text: bool) -> int:
        if chunk.count:
            if chunk.count > self._most_events:
                raise self._endless()
            self.token_count = chunk.count
            is_ending = chunk.finish_reason or self.finish_reason
            # A total at the end does not say in which chunks its tokens came.
            self._is_counted |= not self.pieces or (has_text and not is_ending)
        if self._is_counted:
            return (chunk.count or 0) - len(self.pieces)
        return len(chunk.logprobs or ()) or has_text

    def _add_tokens(self, chunk: Chunk, text: bytes, count: int, time_ms: float) -> None:
        self.chunks += 1
        self.heard_ms, first = time_ms, len(self.pieces)
        if count == 1:
            self.pieces.append(text)
        else:
            own = [entry.piece for entry in chunk.logprobs or ()]
            is_split = len(own) == count and b"".join(own) == text
            self.pieces += own if is_split else [*[b""] * (count - 1), text]
        if chunk.logprobs and len(chunk.logprobs) == count:
            self.logprobs.update(enumerate(chunk.logprobs, first))
        # The tokens of a speculative round follow each other at once, and are one delivery.
        if len(self.pieces) - self._delivered > self._latest.accepted - self._before.accepted:
            self._flush(time_ms)

    def _flush(self, time_ms: float) -> None:
        if not (pieces := self.pieces[self._delivered :]):
            return
        latest, before = self._latest, self._before
        server_ms, drafted, accepted = None, 0, 0
        if latest.server_ms is not None and before.server_ms is not None:
            server_ms = latest.server_ms - before.server_ms
            drafted = min(max(0, latest.drafted - before.drafted), MAX_SERVER_DRAFTS)
            accepted = min(max(0, latest.accepted - before.accepted), drafted)
        is_first, start_ms = not self._delivered, self._delivered_ms
        self._deliver(
            Delivery(self.number, is_first, start_ms, time_ms, pieces, server_ms, drafted, accepted)
        )
        self._delivered, self._delivered_ms, self._before = len(self.pieces), time_ms, latest

    def _lacks_its_last_token(self) -> bool:
        """An end-of-sequence token has no text, and shows only as the finish reason."""
        missing = (self.token_count or 0) - len(self.pieces)
        has_stopped = self.finish_reason in ("eos", "stop")
        return has_stopped and (missing == 1 or (missing > 1 and self._dialect.counts_eos))

    def _endless(self) -> StreamError:
        limit = self.request.spec.max_tokens
        return StreamError(f"The stream went on far past its limit of {limit:,} tokens.")

    def _explain_end(self) -> str:
        reply = self._reply
        if reply.status != 200:
            return self._link.explain(reply)
        words = self._link.quoted(bytes(reply.body))
        parts = ("The stream ended with no finish reason.", reply.problem)
        return " ".join(filter(None, [*parts, words and f"The server also sent: {words}."]))
