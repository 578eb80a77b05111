"""One request's stream: from its bytes to its tokens, and to how it ended.

A chunk is not a token. Where the server counts as it goes, a chunk has as many tokens as the count
rose by, which all arrived together. Elsewhere it stands for one, until the end gives the count.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.events import ERROR, MESSAGE, EventReader, StreamEvent, WholeReader
from decodescope.backends.server.link.messages import DATA, END, SENT
from decodescope.backends.server.link.redaction import Redactor
from decodescope.backends.server.link.replies import Reply, explain, quoted
from decodescope.backends.server.reasoning import inline_reasoning_length
from decodescope.protocols.chunk import Chunk, Logprob, MalformedError, ReportedError, StreamError
from decodescope.protocols.protocol import as_object, asks_for_several_answers
from decodescope.protocols.responses import COMPLETED
from decodescope.session.checks import MAX_PIECE_BYTES, MAX_SERVER_DRAFTS
from decodescope.spec.run_spec import MAX_TOKENS

_MAX_WORDS_BYTES = 65_536
# A stream has a few events beside its tokens, and a proxy may split those.
_SPARE_EVENTS, _EVENTS_A_TOKEN = 256, 2
# Our finish reason for each word of a server's. Any other word fails its request.
_FINISH_REASONS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "complete", COMPLETED), "eos"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call", "pause_turn"), "eos"),
    **dict.fromkeys(("stop", "stop_sequence", "word"), "stop"),
    **dict.fromkeys(("length", "limit", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "context"),
}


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
    """Follows one request.

    1. `take` gets each stamped event of its connection, and cuts the bytes into events.
    2. The protocol reads each event as a chunk, and the dialect adds the server's own figures.
    3. Tokens that arrived together are delivered to the recorder as one step.
    4. `close` settles how it ended: an unknown ending is a failure.
    """

    def __init__(
        self,
        number: int,
        request: Request,
        dialect: Dialect,
        redactor: Redactor,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.number, self.request = number, request
        self.dialect, self._secrets, self._deliver = dialect, redactor, deliver
        self._protocol = dialect.protocol_of(request)
        # As it was sent, and the response as it came, if that is kept.
        self.body = self.raw_reply = b""
        self.arrival_ms = self.sent_ms = self.heard_ms = self.ended_ms = float("nan")
        self.is_over = False
        # Ours, and the server's own word.
        self.finish_reason: str | None = None
        self.finish_word = ""
        self.problem = ""
        self.pieces: list[bytes] = []
        # One for each piece, where the server tells them.
        self.ids: list[int] = []
        # By a token's place in `pieces`.
        self.logprobs: dict[int, Logprob] = {}
        self.token_count: int | None = None
        self.chunks = 0
        # Each call of a tool: the byte of the text at which it begins, and its name.
        self.calls: list[tuple[int, str]] = []
        self.reply_id: str | None = None
        # Whether all of the reply came at once, so that its tokens have no times of their own.
        self.is_whole = not request.is_streamed
        self.figures: dict[str, Any] = {}
        # In bytes of the text. It is settled once the stream is over.
        self.reasoning_length = 0
        # Its status, and the body of a refusal.
        self.reply = Reply()
        self._reader = EventReader() if request.is_streamed else WholeReader()
        self._redactor = redactor.for_an_output()
        # An application's limit may be in a field that the server does not read.
        limit = MAX_TOKENS if request.prompt.recorded else request.spec.max_tokens
        self._most_events = _SPARE_EVENTS + _EVENTS_A_TOKEN * limit
        self._events = self._delivered = self._reasoning_count = 0
        self._is_counted = self._has_answered = self._has_several_answers = False
        # Text that came without a token of its own, and goes with the next.
        self._carried = b""
        self._half_character = ""
        # For each chunk that had text: the byte at which that ended, and when it came.
        self._text_ends, self._text_times = [0], [0.0]
        self._delivered_ms = self._finish_ms = 0.0
        self._latest = self._before = Chunk()

    @property
    def calls_a_tool(self) -> bool:
        return bool(self.calls)

    @property
    def answer(self) -> bytes:
        return b"".join(self.pieces)[self.reasoning_length :]

    @property
    def is_redacted(self) -> bool:
        return self._redactor.has_hidden

    @property
    def first_answer_ms(self) -> float | None:
        """When the first text after any reasoning came, apart from blanks."""
        if self.is_whole or not (answer := self.answer.lstrip()):
            return None
        return self._text_times[bisect_right(self._text_ends, self._text_ends[-1] - len(answer))]

    @property
    def hidden_tokens(self) -> int:
        """Those of a reasoning that the server counted, and never streamed."""
        # A mere summary of it has far fewer bytes than so many tokens would.
        if self.reasoning_length >= 2 * self._reasoning_count or not self.token_count:
            return 0
        return max(0, min(self._reasoning_count, self.token_count - len(self.pieces)))

    def take(self, time_ms: float, kind: int, value: Any) -> None:
        if self.is_over:
            return
        try:
            if self._has_several_answers and self.reply.status == 200:
                self._let_pass(time_ms, kind)
            elif kind == DATA and self.reply.status == 200:
                self._read(self._reader.feed(value), time_ms)
            elif kind == SENT:
                self.arrival_ms, self.sent_ms = value, time_ms
                self.heard_ms = self._delivered_ms = time_ms
                if self.request.prompt.recorded:
                    self._has_several_answers = asks_for_several_answers(as_object(self.body) or {})
            elif kind == END:
                self.reply.take(kind, value)
                self._read(self._reader.finish(), time_ms)
                self.close(time_ms)
            elif len(self.reply.body) < _MAX_WORDS_BYTES:
                self.reply.take(kind, value)
        except StreamError as error:
            self.fail(time_ms, error)

    def _let_pass(self, time_ms: float, kind: int) -> None:
        """The answers' chunks are mixed. It runs to its end, to load the server as it did."""
        self.heard_ms = time_ms
        if kind == END:
            self.finish_reason = "unread"
            self.problem = "It asks for several answers, which are not read."
            self.close(time_ms)

    def fail(self, time_ms: float, error: StreamError) -> None:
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
        if rest := self._redactor.rest().encode():
            self._carried += rest
            self._text_ends[-1] += len(rest)
        text = b"".join(self.pieces) + self._carried
        self.reasoning_length += inline_reasoning_length(text[self.reasoning_length :])
        if self._carried or self._lacks_its_last_token():
            self.pieces.append(self._carried)
            self._flush(self._finish_ms or self.heard_ms)
        has_a_chunk_each = self.dialect.counts_as_it_goes and not self.request.prompt.recorded
        is_counted = self._is_counted or has_a_chunk_each or not self.pieces
        if self.token_count is None and is_counted:
            self.token_count = len(self.pieces)

    def _read(self, events: list[StreamEvent], time_ms: float) -> None:
        for name, data in events:
            if not self.is_over and (chunk := self._chunk_of(name, data)):
                self._take_chunk(chunk, time_ms)
                if chunk.is_last:
                    self.close(time_ms)

    def _chunk_of(self, name: bytes, data: bytes) -> Chunk | None:
        """None for an event of another name that says nothing to us, such as a ping."""
        try:
            if name == ERROR:
                raise ReportedError
            chunk = self._protocol.read_reply(data)
            self.dialect.add_figures(chunk, data)
        except ReportedError:
            words = quoted(data, self._secrets) or "it gave no reason"
            raise StreamError(f"The server reported an error: {words}.") from None
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                return Chunk(is_last=True)
            if name != MESSAGE:
                return None
            words = quoted(data, self._secrets)
            raise MalformedError(f"The server sent a malformed event: {words}.") from None
        self.is_whole |= chunk.is_whole
        if chunk.is_whole and not self.request.prompt.recorded:
            raise StreamError(
                "The server did not stream its answer, so the tokens' times are unknown."
            )
        return None if name != MESSAGE and chunk == Chunk() else chunk

    def _take_chunk(self, chunk: Chunk, time_ms: float) -> None:
        self._events += 1
        if chunk.figures:
            self.figures |= {
                name: figure for name, figure in chunk.figures.items() if figure is not None
            }
        has_text = bool(chunk.reasoning or chunk.text)
        text = self._take_text(chunk, time_ms) if has_text else b""
        if self._events > self._most_events or len(text) + len(self._carried) > MAX_PIECE_BYTES:
            raise self._endless()
        self.reply_id = chunk.reply_id or self.reply_id
        self._reasoning_count = chunk.reasoning_count or self._reasoning_count
        if chunk.server_ms is not None:
            self._latest = chunk
        if (count := self._new_tokens(chunk, has_text)) > 0:
            # A count that follows the finish reason is of a token that came with that.
            self._add_tokens(chunk, self._carried + text, count, self._finish_ms or time_ms)
            self._carried = b""
        else:
            self._carried += text
        if chunk.finish_reason and chunk.finish_reason != self.finish_word:
            self._finish(chunk, time_ms)

    def _take_text(self, chunk: Chunk, time_ms: float) -> bytes:
        reasoning = self._encoded(chunk.reasoning) if chunk.reasoning else b""
        text = reasoning + self._encoded(chunk.text)
        if not self._has_answered:
            if reasoning:
                self.reasoning_length = self._text_ends[-1] + len(reasoning)
            self._has_answered = bool(chunk.text.strip())
        for at, name in chunk.calls:
            start = (
                self._text_ends[-1] + len(reasoning) + len(chunk.text[:at].encode(errors="replace"))
            )
            self.calls.append((start, name))
        self._text_ends.append(self._text_ends[-1] + len(text))
        self._text_times.append(time_ms)
        return text

    def _encoded(self, text: str) -> bytes:
        """A server that counts in UTF-16 may send the two halves of a character apart."""
        if text and (self._half_character or not text.isascii()):
            text, self._half_character = self._half_character + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half_character = text[:-1], text[-1]
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        return self._redactor.shown(text).encode() if text else b""

    def _finish(self, chunk: Chunk, time_ms: float) -> None:
        word = quoted(str(chunk.finish_reason).encode(errors="replace"), self._secrets)
        self.finish_word = word
        if not (reason := _FINISH_REASONS.get(word.lower())):
            raise StreamError(f"The server ended the request with the reason {word}.")
        if not self.finish_reason:
            self.finish_reason = self._reason_behind(word.lower(), chunk) or reason
            self._finish_ms = time_ms

    def _reason_behind(self, word: str, chunk: Chunk) -> str | None:
        """For a word that servers use for more than one ending."""
        is_vague = self.dialect.has_vague_endings
        if is_vague and word == COMPLETED and (chunk.count or 0) >= self.request.spec.max_tokens:
            # In ASCII each token has a chunk, so one that had none ended the output.
            has_eos = chunk.count == len(self.pieces) + 1 and all(map(bytes.isascii, self.pieces))
            return "eos" if has_eos else "length"
        if word not in ("stop", COMPLETED) and not (is_vague and word == "end_turn"):
            return None
        may_be_a_string = chunk.met_stop_string
        if may_be_a_string is None:
            may_be_a_string = bool(self.request.stops or self.dialect.model_stops)
        return "stop" if may_be_a_string else "eos"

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
        if chunk.ids and len(chunk.ids) == count and len(self.ids) == first:
            self.ids += chunk.ids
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
        missing = (self.token_count or 0) - len(self.pieces) - self.hidden_tokens
        has_stopped = self.finish_reason in ("eos", "stop")
        return has_stopped and (missing == 1 or (missing > 1 and self.dialect.counts_eos))

    def _endless(self) -> StreamError:
        limit = self.request.spec.max_tokens
        return StreamError(f"The stream went on far past its limit of {limit:,} tokens.")

    def _explain_end(self) -> str:
        reply = self.reply
        if reply.status != 200:
            return explain(reply, self._secrets)
        words = quoted(bytes(self._reader.stray), self._secrets)
        parts = ("The stream ended with no finish reason.", reply.problem)
        return " ".join(filter(None, [*parts, words and f"The server also sent: {words}."]))
