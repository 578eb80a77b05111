"""What a run yields: append-only tables, the same on the wire, in memory and in the file."""

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.sampling.stages import STAGES
from decodescope.session.stages import DEVICE_STAGES, STALL_CAUSES, TIMED_STAGES

Table: TypeAlias = NDArray[Any]
Rows: TypeAlias = dict[str, Table]
FinishReason = Literal["eos", "stop", "length", "context", "error"]
# The reasons of an output that was cut off.
CUT_OFF = ("length", "context")
# Those of one that has no proper end. In a recording, the application may give a request up, and
# a reply that passed may be one that we cannot read.
UNFINISHED = ("error", "cancelled", "unread")

# STAGE_ms is what a stage added to its step; the others are the same stage on each clock.
STEP_TIMES = (
    "start_ms",
    "total_ms",
    *(f"{stage}{clock}_ms" for stage in TIMED_STAGES for clock in ("", "_wall", "_cpu")),
    *(f"{stage}_device_ms" for stage in DEVICE_STAGES),
    "grammar_hidden_ms",
    "stalled_ms",
    *(f"{cause}_ms" for cause in STALL_CAUSES),
)
_BY_CLOCK = {f"{stage}_{clock}_ms" for stage in TIMED_STAGES for clock in ("wall", "cpu", "device")}

# The parts of a request that a server may time itself.
SERVER_TIMES = ("queue", "load", "prefill", "decode")

# The top candidates by the model, after the grammar, and after the sampler.
CANDIDATES = (3, 10)
# Equal bins of log10(probability) up to 0; the first also holds everything less likely.
HISTOGRAM_BINS = 64
HISTOGRAM_FLOOR = -16.0
# The probability in the middle of each bin.
HISTOGRAM_CENTRES = 10 ** (
    (1 - (np.arange(HISTOGRAM_BINS) + 0.5) / HISTOGRAM_BINS) * HISTOGRAM_FLOOR
)


class GrammarCheck(IntEnum):
    """How a token got past the grammar."""

    # Under mask-first, or with no grammar.
    NONE = 0
    HIT = 1
    MISS = 2
    # Too many survivors to check one by one, so the full mask checked them.
    TOO_MANY = 3
    # Under any strategy, the grammar was still waiting for the text that it starts after.
    FREE = 4


class Origin(IntEnum):
    """What became of the draft at a token's place."""

    # There was none.
    PLAIN = 0
    ACCEPTED = 1
    # Accepted only because the rule was relaxed.
    RELAXED = 2
    CORRECTED = 3
    # The grammar had masked the draft.
    CORRECTED_BY_GRAMMAR = 4


ACCEPTED = (Origin.ACCEPTED, Origin.RELAXED)


_ABSENT: dict[str, float | bytes] = {"f": np.nan, "i": -1, "u": 0, "S": b""}


class Column(NamedTuple):
    dtype: str
    unit: str = ""
    shape: tuple[int, ...] = ()

    @property
    def absent(self) -> float | bytes:
        """What it holds where nothing was recorded."""
        return _ABSENT[np.dtype(self.dtype).kind]


TABLES: dict[str, dict[str, Column]] = {
    "vocabulary": {"end": Column("<i8", "bytes")},
    "vocabulary_bytes": {"byte": Column("u1")},
    "requests": {
        "seed": Column("<u8"),
        # Whether it was sent to a server without that seed.
        "is_unseeded": Column("u1"),
        "prompt_start": Column("<i8", "tokens"),
        "prompt_length": Column("<i4", "tokens"),
        "reference_length": Column("<i4", "tokens"),
        # When it was to arrive, unless that depends on when another ends.
        "due_ms": Column("<f8", "ms"),
        # The turn before it in its conversation.
        "parent": Column("<i4"),
        # Whether we wrote it from that turn's answer, and so it had no time of its own.
        "follows": Column("u1"),
        "protocol": Column("S16"),
        # Each is a text, and the last two are JSON. With no prompt, it has the run's single one.
        "name": Column("<u4"),
        "prompt": Column("<u4"),
        "settings": Column("<u4"),
    },
    # A text is the one `before` it, and then these of `text_bytes`. They are numbered from 1, and 0
    # is the empty text. So texts share what they have in common.
    "texts": {
        "before": Column("<u4"),
        "start": Column("<i8", "bytes"),
        "length": Column("<i4", "bytes"),
    },
    "text_bytes": {"byte": Column("u1")},
    # A request's prefill. Under a fixed concurrency, its arrival is known only by then.
    "starts": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "arrival_ms": Column("<f8", "ms"),
        # Of the prompt's own grammar, just before that step. Absent if there was none to compile.
        "compile_ms": Column("<f8", "ms"),
    },
    "prompts": {"id": Column("<i4")},
    # Where a later turn's tokens are in those, once the turn before it has been answered.
    "later_prompts": {
        "request": Column("<i4"),
        "prompt_start": Column("<i8", "tokens"),
        "prompt_length": Column("<i4", "tokens"),
    },
    "results": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "finish_reason": Column("S12"),
        "text_length": Column("<i8", "bytes"),
        # The engine's own account of the output, against which its tokens are audited.
        "first_id": Column("<i4"),
        "token_count": Column("<i4", "tokens"),
        "valid": Column("i1"),
        "problem": Column("S512"),
    },
    "steps": {
        "prefill": Column("u1"),
        "batch": Column("<i4", "requests"),
        "cached_tokens": Column("<i8", "tokens"),
        **{name: Column("<f4" if name in _BY_CLOCK else "<f8", "ms") for name in STEP_TIMES},
    },
    "memory": {
        "step": Column("<i8"),
        "used_bytes": Column("<i8", "bytes"),
        "cache_bytes": Column("<i8", "bytes"),
        "cache_reserved_bytes": Column("<i8", "bytes"),
        # The time of a fixed sum, which shows how quick the host was at that moment.
        "pace_ms": Column("<f4", "ms"),
    },
    "tokens": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "id": Column("<i4"),
        "time_ms": Column("<f8", "ms"),
        "mask_ms": Column("<f8", "ms"),
        "check": Column("u1"),
        "origin": Column("u1"),
    },
    # Under speculation, a request's part in a decode step. `drafts` holds each one's in turn.
    "rounds": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "drafted": Column("<i4", "tokens"),
        "accepted": Column("<i4", "tokens"),
        "copied": Column("u1"),
    },
    "drafts": {"id": Column("<i4")},
    # The decode steps of the same tokens without speculation, less the probe and stalls.
    "plain_steps": {"batch": Column("<i4", "requests"), "time_ms": Column("<f8", "ms")},
    # The masks of the first outputs again, by another stack's engine. No time means that it failed.
    "other_masks": {"engine": Column("S16"), "mask_ms": Column("<f8", "ms")},
    # A rewrite of a GBNF that made this run's grammar work faster, once for each rule that it
    # needs. It has no rule if those were not singled out. One row with no kind says that none did.
    "rewrites": {
        "kind": Column("S24"),
        "rule": Column("S128"),
        "line": Column("<i4"),
        "saved_share": Column("<f4", "share"),
    },
    # A token at which the minimum length kept the model from ending.
    "suppressions": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "probability": Column("<f4", "probability"),
        "likeliest": Column("u1"),
    },
    # A token for which the sampler's stages ran one at a time. One that was off has no time.
    "sampler_stages": {
        "token": Column("<i8"),
        # Its logit before any stage. With its logprob, that gives every candidate's logit.
        "logit": Column("<f4"),
        "xtc_draw": Column("<f8"),
        "mirostat_mu": Column("<f8", "bits"),
        **{f"{stage}_ms": Column("<f4", "ms") for stage in STAGES},
    },
    # One row for each row of `tokens`, or none in a run that recorded timing only.
    "probes": {
        "logprob": Column("<f4", "nats"),
        "final_probability": Column("<f4", "probability"),
        "rank": Column("<i4"),
        "entropy": Column("<f4", "bits"),
        "allowed_count": Column("<i4", "tokens"),
        "allowed_logprob": Column("<f4", "nats"),
        "wanted_id": Column("<i4"),
        "best_logprob": Column("<f4", "nats"),
        "best_allowed_logprob": Column("<f4", "nats"),
        "kept_count": Column("<i4", "tokens"),
        "shift": Column("<f4", "probability"),
        "full_mask_ms": Column("<f8", "ms"),
    },
    # The rest of each probe, apart because it is wide and read one token at a time.
    "distributions": {
        "candidate_id": Column("<i4", "", CANDIDATES),
        "candidate_logprob": Column("<f4", "nats", CANDIDATES),
        "candidate_allowed": Column("u1", "", CANDIDATES),
        "candidate_final_probability": Column("<f4", "probability", CANDIDATES),
        "histogram": Column("<i4", "tokens", (HISTOGRAM_BINS,)),
        "allowed_histogram": Column("<i4", "tokens", (HISTOGRAM_BINS,)),
    },
    # The tokens whose full logits are kept. Each has as many rows of `logits` as the vocabulary.
    "kept": {"token": Column("<i8")},
    "logits": {"logit": Column("<f4"), "allowed": Column("u1")},
    # The token that each revised row belongs to.
    "revisions": {"token": Column("<i8")},
    # The rest come from a server's streams. Without `engine_steps`, a step is one delivery of
    # tokens to one request, and lasts from its delivery before. So different requests' overlap.
    "sends": {
        "request": Column("<i4"),
        # When it was due, and when it was written to its connection.
        "arrival_ms": Column("<f8", "ms"),
        "sent_ms": Column("<f8", "ms"),
        # A text.
        "body": Column("<u4"),
    },
    # Twenty times a second, how late the process that stamps the chunks was for its timer.
    "client_lags": {"time_ms": Column("<f8", "ms"), "lag_ms": Column("<f4", "ms")},
    # What the server said of a request that has ended, and what its stream showed.
    "responses": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "ended_ms": Column("<f8", "ms"),
        "prompt_tokens": Column("<i4", "tokens"),
        "cached_tokens": Column("<i4", "tokens"),
        # The events that brought text or tokens.
        "chunks": Column("<i4"),
        # Whether it was not streamed, so that only its end has a time.
        "is_whole": Column("u1"),
        # Texts: JSON of each tool call's first byte and name, and the body, compressed by zlib.
        "calls": Column("<u4"),
        "reply": Column("<u4"),
        # HTTP's status code, and the finish reason in the server's own word.
        "status": Column("<i2"),
        "finish_word": Column("S48"),
        # Tokens of reasoning that the server counted, and did not stream.
        "hidden_tokens": Column("<i4", "tokens"),
        "reasoning_length": Column("<i8", "bytes"),
        "first_answer_ms": Column("<f8", "ms"),
        # Inside a server: whether the request had its sampler compute logprobs.
        "wants_logprobs": Column("u1"),
        **{f"server_{name}_ms": Column("<f8", "ms") for name in SERVER_TIMES},
        "rounds": Column("<i4"),
        "drafted": Column("<i4", "tokens"),
        "accepted": Column("<i4", "tokens"),
        "acceptance_length": Column("<f4", "tokens"),
        # How many rounds accepted more than 0, 1, 2, … drafts.
        "by_position": Column("<i4", "", (MAX_DRAFT_LENGTH,)),
    },
    # Texts: a request's prompt as the server renders it, and its token ids as 32-bit integers.
    "renderings": {
        "request": Column("<i4"),
        "text": Column("<u4"),
        "ids": Column("<u4"),
        # Of a server that cuts a longer prompt without saying so.
        "context_length": Column("<i4", "tokens"),
        # A mark that ends a turn in that text, and is no token of the model's.
        "foreign_mark": Column("S24"),
    },
    # These three are seen inside a server. Steps overlap only if they are of different engines.
    "schedules": {
        "step": Column("<i8"),
        "engine": Column("<i4"),
        "waiting": Column("<i4", "requests"),
        "kv_usage": Column("<f4", "share"),
    },
    # The part of a prompt that a step read. After a preemption, that includes the output so far.
    "prefills": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "tokens": Column("<i4", "tokens"),
    },
    # The step that took a request up again, and when it had been set aside.
    "preemptions": {
        "request": Column("<i4"),
        "step": Column("<i8"),
        "since_ms": Column("<f8", "ms"),
    },
    # A decode step by the server's own clock.
    "server_steps": {"step": Column("<i8"), "server_ms": Column("<f4", "ms")},
    # Its /metrics now and then, which count its other clients too.
    "server_metrics": {
        "time_ms": Column("<f8", "ms"),
        "waiting": Column("<f4", "requests"),
        "running": Column("<f4", "requests"),
        "kv_usage": Column("<f4", "share"),
        "acceptance_length": Column("<f4", "tokens"),
        # These count from the server's start.
        "rounds": Column("<f8"),
        "drafted": Column("<f8", "tokens"),
        "accepted": Column("<f8", "tokens"),
        "by_position": Column("<f8", "", (MAX_DRAFT_LENGTH,)),
        "ended": Column("<f8", "requests"),
        "first_tokens": Column("<f8", "tokens"),
        "output_tokens": Column("<f8", "tokens"),
        "prompt_tokens": Column("<f8", "tokens"),
        "cached_tokens": Column("<f8", "tokens"),
        "prefill_seconds": Column("<f8", "s"),
        "decode_seconds": Column("<f8", "s"),
        "preemptions": Column("<f8", "requests"),
    },
    # What the likeliest few tokens show of the grammar's mask, at the tokens that have them.
    "known_masks": {
        "token": Column("<i8"),
        # Of those that are known to be masked. Others may be too.
        "masked_probability": Column("<f4", "probability"),
        # Whether the server's first draw broke the grammar, so that it had to mask and draw again.
        "rejected": Column("i1"),
    },
}

# From an untimed pass: after a strategy that computes no masks, or for a server's logprobs. They
# replace the rows above, or stand in for them.
TABLES |= {f"revised_{table}": TABLES[table] for table in ("probes", "distributions")}
# The figures that need the sampler's own distribution, with their values where it is not seen.
WITHOUT_THE_SAMPLERS_DISTRIBUTION = {
    ("probes", "kept_count"): -1,
    ("probes", "final_probability"): np.nan,
    ("probes", "shift"): np.nan,
    ("distributions", "candidate_final_probability"): np.nan,
}
# These are read from disk when they are needed.
WIDE_TABLES = ("distributions", "revised_distributions", "logits", "text_bytes")

DTYPES = {
    table: np.dtype([(name, column.dtype, column.shape) for name, column in columns.items()])
    for table, columns in TABLES.items()
}
_IN_ORDER = {table: itemgetter(*columns) for table, columns in TABLES.items()}


def make_rows(table: str, count: int = 1, /, **values: Any) -> Table:
    """Rows of a table. Every column must be given, so that none is silently zero."""
    rows = np.empty(count, DTYPES[table])
    for name in TABLES[table]:
        rows[name] = values[name]
    return rows


def rows_of(table: str, records: Iterable[Mapping[str, Any]]) -> Table:
    """For a few rows, this is several times quicker than `make_rows`."""
    return np.array(list(map(_IN_ORDER[table], records)), DTYPES[table])


def _absent_row(table: str) -> Table:
    """As plain bytes, which numpy copies many times as fast as a record."""
    absent = {name: column.absent for name, column in TABLES[table].items()}
    return make_rows(table, **absent).view(f"V{DTYPES[table].itemsize}")


_ABSENT_ROWS = {table: _absent_row(table) for table in TABLES}


def partial_rows(table: str, count: int = 1, /, **values: Any) -> Table:
    """Rows in which every column that is not given is absent."""
    rows = _ABSENT_ROWS[table].repeat(count).view(DTYPES[table])
    for name, value in values.items():
        rows[name] = value
    return rows


def vocabulary_rows(pieces: list[bytes]) -> Rows:
    data = np.frombuffer(b"".join(pieces), np.uint8)
    ends = np.cumsum([len(piece) for piece in pieces])
    return {
        "vocabulary": make_rows("vocabulary", len(ends), end=ends),
        "vocabulary_bytes": make_rows("vocabulary_bytes", len(data), byte=data),
    }


class RowsByRequest:
    """Where each request's rows are in a table, in their own order."""

    def __init__(self, rows: Table, request_count: int) -> None:
        # All the rows, one request after another, and where each request's end among them.
        self.order: NDArray[np.intp] = np.argsort(rows["request"], kind="stable")
        self.ends = np.bincount(rows["request"], minlength=request_count).cumsum()

    def __getitem__(self, request: int) -> NDArray[np.intp]:
        return self.order[self.ends[request - 1] if request else 0 : self.ends[request]]

    def __iter__(self) -> Iterator[NDArray[np.intp]]:
        return (self[request] for request in range(len(self.ends)))
