"""Turns what the streams delivered into a session's rows."""

from itertools import chain
from threading import Event
from typing import Any

import numpy as np

from decodescope.backends.server.judging import judge
from decodescope.backends.server.stream import Delivery, Stream
from decodescope.backends.server.streams import Update
from decodescope.grammar.validity import Validity
from decodescope.session.records import Origin, Rows, Table, make_rows, partial_rows
from decodescope.session.texts import TextWriter
from decodescope.spec.groups.speculation import MAX_DRAFT_LENGTH

# No server sends an end-of-sequence token's text, so this stands in for it.
EOS_ID, _EOS_TEXT = 0, b"<EOS>"


class Pieces(dict[bytes, int]):
    """The session's own vocabulary: each piece of text gets the next id when it first comes."""

    def __init__(self) -> None:
        self._new, self._byte_count = [_EOS_TEXT], 0

    def __missing__(self, piece: bytes) -> int:
        self._new.append(piece)
        self[piece] = len(self) + 1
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


class Recorder:
    def __init__(self, request_count: int) -> None:
        self.pieces, self.texts = Pieces(), TextWriter()
        self.deliveries: list[Delivery] = []
        self._steps = 0
        # The run's clock starts when its first request is due.
        self._zero_ms: float | None = None
        self._arrivals = np.full(request_count, np.nan)
        self._owners: list[Table] = []

    def token_rows(self, request: int) -> Table:
        """Where a request's tokens are in the session's table of them."""
        self._owners[:] = [np.concatenate(self._owners)]
        return np.flatnonzero(self._owners[0] == request)

    def rows(self, update: Update, metrics: list[Table]) -> Rows:
        """Those of all that has happened since the last call, apart from the endings."""
        rows: Rows = {}
        if update.sent:
            rows["sends"] = self._sends(update.sent)
            rows |= self.texts.new_rows()
        if self.deliveries:
            rows |= self._delivered()
        if self._zero_ms is not None and update.lag_ms is not None:
            time_ms = update.now_ms - self._zero_ms
            rows["client_lags"] = make_rows("client_lags", time_ms=time_ms, lag_ms=update.lag_ms)
        if metrics and self._zero_ms is not None:
            rows["server_metrics"] = np.concatenate(metrics)
            rows["server_metrics"]["time_ms"] -= self._zero_ms
            metrics.clear()
        return rows and self.pieces.new_rows() | rows

    def _sends(self, sent: list[Stream]) -> Table:
        numbers, arrivals, times = np.array(
            [(stream.number, stream.arrival_ms, stream.sent_ms) for stream in sent]
        ).T
        if self._zero_ms is None:
            self._zero_ms = float(arrivals.min())
        self._arrivals[numbers.astype(int)] = arrivals = arrivals - self._zero_ms
        return make_rows(
            "sends",
            len(sent),
            request=numbers,
            arrival_ms=arrivals,
            sent_ms=times - self._zero_ms,
            body=[self.texts.add(stream.body) for stream in sent],
        )

    def _delivered(self) -> Rows:
        columns = dict(zip(Delivery._fields, zip(*self.deliveries, strict=True), strict=True))
        self.deliveries.clear()
        pieces = columns.pop("pieces")
        own = {name: np.array(values, float) for name, values in columns.items()}
        requests, is_first = own["request"].astype(np.int32), own["is_first"] > 0
        starts, ends = own["start_ms"] - self._zero_ms, own["end_ms"] - self._zero_ms
        steps = self._steps + np.arange(len(requests))
        self._steps += len(steps)
        counts = np.fromiter(map(len, pieces), int)
        self._owners.append(requests.repeat(counts))
        # Of each token within its delivery.
        positions = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        drafted, accepted = own["drafted"].repeat(counts), own["accepted"].repeat(counts)
        origins = np.select(
            [positions < accepted, (positions == accepted) & (accepted < drafted)],
            [Origin.ACCEPTED, Origin.CORRECTED],
            Origin.PLAIN,
        )
        is_timed = ~np.isnan(own["server_ms"])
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
                request=self._owners[-1],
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
                arrival_ms=self._arrivals[requests[is_first]],
            ),
            "server_steps": make_rows(
                "server_steps",
                is_timed.sum(),
                step=steps[is_timed],
                server_ms=own["server_ms"][is_timed],
            ),
            # Counters of drafts come with the server's clock.
            "rounds": partial_rows(
                "rounds",
                is_timed.sum(),
                request=requests[is_timed],
                step=steps[is_timed],
                drafted=own["drafted"][is_timed],
                accepted=own["accepted"][is_timed],
            ),
        }

    def endings(self, ended: list[Stream], stop: Event) -> Rows:
        """This checks each output against its grammar, unless the run has been stopped."""
        rows = {table: partial_rows(table, len(ended)) for table in ("results", "responses")}
        for index, stream in enumerate(ended):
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
        return self.pieces.new_rows() | rows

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
        zero_ms, answer_ms = self._zero_ms or 0, stream.first_answer_ms
        figures = stream.figures | {
            "ended_ms": stream.ended_ms - zero_ms,
            "chunks": stream.chunks,
            "status": stream.reply.status,
            "finish_word": stream.finish_word.encode(),
            "hidden_tokens": stream.hidden_tokens,
            "reasoning_length": stream.reasoning_length,
            "first_answer_ms": answer_ms and answer_ms - zero_ms,
        }
        if positions := stream.figures.get("by_position"):
            figures["by_position"] = [*positions, *[-1] * MAX_DRAFT_LENGTH][:MAX_DRAFT_LENGTH]
        return figures
