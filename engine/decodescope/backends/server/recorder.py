"""Turns what the streams delivered into a session's rows."""

import zlib
from itertools import chain
from threading import Event
from typing import Any

import msgspec
import numpy as np

from decodescope.backends.server.dialects.dialect import Rendering
from decodescope.backends.server.judging import judge
from decodescope.backends.server.stream import Delivery, Stream
from decodescope.backends.server.streams import Update
from decodescope.grammar.validity import Validity
from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.session.records import Origin, Rows, Table, make_rows, partial_rows
from decodescope.session.texts import TextWriter

# No server sends an end-of-sequence token's text, so this stands in for it.
EOS_ID, _EOS_TEXT = 0, b"<EOS>"
_BYTES_AN_ENTRY, _MOST_REMEMBERED_BYTES = 100, 30_000_000


class Pieces(dict[bytes, int]):
    """The session's own vocabulary: each piece of text gets the next id when it first comes."""

    def __init__(self) -> None:
        self._new, self._count, self._byte_count = [_EOS_TEXT], 1, 0
        self._remembered_bytes = 0

    def __missing__(self, piece: bytes) -> int:
        # Whole replies never repeat, and must not fill the memory of a long recording.
        self._remembered_bytes += len(piece) + _BYTES_AN_ENTRY
        if self._remembered_bytes > _MOST_REMEMBERED_BYTES:
            self._remembered_bytes = 0
            self.clear()
        self._new.append(piece)
        self[piece], self._count = self._count, self._count + 1
        return self[piece]

    def new_rows(self) -> Rows:
        new, self._new = self._new, []
        ends = self._byte_count + np.cumsum([len(piece) for piece in new], dtype=int)
        data = np.frombuffer(b"".join(new), np.uint8)
        self._byte_count += len(data)
        return {
            "vocabulary": make_rows("vocabulary", len(new), end=ends),
            "vocabulary_bytes": make_rows("vocabulary_bytes", len(data), byte=data),
        }


class StreamRecorder:
    """Gathers the deliveries of all streams, and makes rows of them twenty times a second."""

    def __init__(self, remembered: int = 0) -> None:
        """It remembers where the tokens of so many of the first requests are."""
        self.pieces, self.texts = Pieces(), TextWriter()
        self.deliveries: list[Delivery] = []
        self._steps = 0
        # The run's clock starts when its first request is due.
        self.zero_ms: float | None = None
        # Of the requests that are under way.
        self._arrivals: dict[int, float] = {}
        self._tokens = 0
        self._token_rows: list[list[Table]] = [[] for _ in range(remembered)]

    def token_rows(self, request: int) -> Table:
        """Where a request's tokens are in the session's table of them."""
        return np.concatenate(self._token_rows[request])

    def rows(self, update: Update, metrics: list[Table]) -> Rows:
        """Those of all that has happened since the last call, apart from the endings."""
        rows: Rows = {}
        if update.sent:
            rows["sends"] = self._sends(update.sent)
            rows |= self.texts.new_rows()
        if self.deliveries:
            rows |= self._delivered()
        if self.zero_ms is not None:
            time_ms = update.now_ms - self.zero_ms
            rows["client_lags"] = make_rows("client_lags", time_ms=time_ms, lag_ms=update.lag_ms)
        if metrics and self.zero_ms is not None:
            rows["server_metrics"] = np.concatenate(metrics)
            rows["server_metrics"]["time_ms"] -= self.zero_ms
            metrics.clear()
        return rows and self.pieces.new_rows() | rows

    def _sends(self, sent: list[Stream]) -> Table:
        numbers, arrivals, times = np.array(
            [(stream.number, stream.arrival_ms, stream.sent_ms) for stream in sent]
        ).T
        if self.zero_ms is None:
            self.zero_ms = float(arrivals.min())
        arrivals = arrivals - self.zero_ms
        self._arrivals |= zip(numbers.astype(int).tolist(), arrivals.tolist(), strict=True)
        return make_rows(
            "sends",
            len(sent),
            request=numbers,
            arrival_ms=arrivals,
            sent_ms=times - self.zero_ms,
            body=[self.texts.add(stream.body) for stream in sent],
        )

    def _delivered(self) -> Rows:
        columns = dict(zip(Delivery._fields, zip(*self.deliveries, strict=True), strict=True))
        self.deliveries.clear()
        pieces = columns.pop("pieces")
        numbers = {name: np.array(values, float) for name, values in columns.items()}
        requests, is_first = numbers["request"].astype(np.int32), numbers["is_first"] > 0
        starts, ends = numbers["start_ms"] - self.zero_ms, numbers["end_ms"] - self.zero_ms
        steps = self._steps + np.arange(len(requests))
        self._steps += len(steps)
        counts = np.fromiter(map(len, pieces), int)
        owners = requests.repeat(counts)
        for request in np.unique(requests[requests < len(self._token_rows)]).tolist():
            self._token_rows[request].append(self._tokens + np.flatnonzero(owners == request))
        self._tokens += len(owners)
        # Of each token within its delivery.
        positions = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        drafted, accepted = numbers["drafted"].repeat(counts), numbers["accepted"].repeat(counts)
        origins = np.select(
            [positions < accepted, (positions == accepted) & (accepted < drafted)],
            [Origin.ACCEPTED, Origin.CORRECTED],
            Origin.PLAIN,
        )
        is_timed = ~np.isnan(numbers["server_ms"])
        return {
            "steps": partial_rows(
                "steps",
                len(steps),
                prefill=is_first,
                batch=1,
                start_ms=starts,
                total_ms=ends - starts,
            ),
            "tokens": partial_rows(
                "tokens",
                len(positions),
                request=owners,
                step=steps.repeat(counts),
                id=np.fromiter(map(self.pieces.__getitem__, chain.from_iterable(pieces)), int),
                time_ms=ends.repeat(counts),
                origin=origins,
            ),
            "starts": partial_rows(
                "starts",
                is_first.sum(),
                request=requests[is_first],
                step=steps[is_first],
                arrival_ms=[self._arrivals[request] for request in requests[is_first].tolist()],
            ),
            "server_steps": make_rows(
                "server_steps",
                is_timed.sum(),
                step=steps[is_timed],
                server_ms=numbers["server_ms"][is_timed],
            ),
            # Counters of drafts come with the server's clock.
            "rounds": partial_rows(
                "rounds",
                is_timed.sum(),
                request=requests[is_timed],
                step=steps[is_timed],
                drafted=numbers["drafted"][is_timed],
                accepted=numbers["accepted"][is_timed],
            ),
        }

    def renderings(self, found: list[tuple[int, Rendering]]) -> Rows:
        rows = make_rows(
            "renderings",
            len(found),
            request=[request for request, _ in found],
            text=[self.texts.add(one.text.encode(errors="replace")) for _, one in found],
            context_length=[one.context_length for _, one in found],
            foreign_mark=[one.foreign_mark for _, one in found],
            ids=[self.texts.add(np.array(one.ids, "<i4").tobytes()) for _, one in found],
        )
        return self.texts.new_rows() | {"renderings": rows}

    def endings(self, ended: list[Stream], stop: Event) -> Rows:
        """This checks each output against its grammar, unless the run has been stopped."""
        rows = {table: partial_rows(table, len(ended)) for table in ("results", "responses")}
        for index, stream in enumerate(ended):
            self._arrivals.pop(stream.number, None)
            verdict = Validity(None) if stop.is_set() else judge(stream)
            columns = {
                "results": self._result(stream, verdict),
                "responses": self._response(stream),
            }
            for table, values in columns.items():
                row = rows[table][index]
                row["request"], row["step"] = stream.number, self._steps - 1
                for name, value in values.items():
                    if value is not None:
                        row[name] = value
        return self.pieces.new_rows() | self.texts.new_rows() | rows

    def _result(self, stream: Stream, verdict: Validity) -> dict[str, Any]:
        return {
            "finish_reason": stream.finish_reason,
            "text_length": sum(map(len, stream.pieces)),
            "first_id": self.pieces[stream.pieces[0]] if stream.pieces else None,
            "token_count": stream.token_count,
            "valid": verdict.valid,
            "problem": (stream.problem or verdict.problem).encode(errors="replace"),
        }

    def _response(self, stream: Stream) -> dict[str, Any]:
        zero_ms, answer_ms = self.zero_ms or 0, stream.first_answer_ms
        figures = stream.figures | {
            "ended_ms": stream.ended_ms - zero_ms,
            "chunks": None if stream.is_whole else stream.chunks,
            "is_whole": stream.is_whole,
            "calls": self.texts.add(msgspec.json.encode(stream.calls) if stream.calls else b""),
            "reply": self.texts.add(stream.raw_reply and zlib.compress(stream.raw_reply, 1)),
            "status": stream.reply.status,
            "finish_word": stream.finish_word.encode(),
            "hidden_tokens": stream.hidden_tokens,
            "reasoning_length": stream.reasoning_length,
            "first_answer_ms": answer_ms and answer_ms - zero_ms,
        }
        if positions := stream.figures.get("by_position"):
            figures["by_position"] = [*positions, *[-1] * MAX_DRAFT_LENGTH][:MAX_DRAFT_LENGTH]
        return figures
