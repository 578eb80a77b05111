"""Gives a timed output the probabilities from a second, untimed request for the same text.

The distortion is a lower bound. Of the listed tokens, it counts those that the grammar forbids, and
those that the sampler skipped for less likely ones. For a JSON Schema, a token counts as forbidden
only if it breaks JSON's syntax or the schema's top-level type.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from decodescope.backends.server.dialects.dialect import RAW_LOGPROBS, Dialect
from decodescope.backends.server.dialects.stage_fields import stages_on
from decodescope.backends.server.recorder import EOS_ID, Pieces
from decodescope.backends.server.stream import Stream
from decodescope.formatting import common_prefix_length
from decodescope.grammar.languages import Language, language_of
from decodescope.grammar.validity import CHECK_SECONDS
from decodescope.protocols.chunk import Logprob
from decodescope.sampling.reference import stage_counts, weights
from decodescope.sampling.samplers import ORDERS, SAMPLER_STAGES, SamplerRule, SamplingParams
from decodescope.session.records import CANDIDATES, Rows, Table, partial_rows
from decodescope.spec.run_spec import RunSpec

_TABLES = ("revisions", "revised_probes", "revised_distributions", "known_masks")
# A token that is less likely than this after temperature may be rounded away.
_SURELY_LISTED = 1e-30


class _Top(NamedTuple):
    """The likeliest tokens at one position, in order."""

    pieces: list[bytes]
    logprobs: Table


def shared_positions(timed: Stream, again: Stream) -> Iterator[int]:
    """Where both requests put out the same token, after the same tokens."""
    if timed.ids and again.ids:
        yield from range(common_prefix_length(timed.ids, again.ids))
        return
    lead = other_lead = b""
    for position, (piece, other) in enumerate(zip(timed.pieces, again.pieces, strict=False)):
        if not lead and not other_lead and piece and other and piece != other:
            return
        # A chunk's tokens may have no text of their own, so one side can be ahead for a while.
        was_level, lead, other_lead = not lead and not other_lead, lead + piece, other_lead + other
        common = min(len(lead), len(other_lead))
        if lead[:common] != other_lead[:common]:
            return
        lead, other_lead = lead[common:], other_lead[common:]
        if was_level and piece == other and (piece or _both_end_at(position, timed, again)):
            yield position


def _both_end_at(position: int, *streams: Stream) -> bool:
    return all(
        len(stream.pieces) == position + 1 and stream.finish_reason == "eos" for stream in streams
    )


def distribution_rows(
    timed: Stream,
    again: Stream,
    survivors: Stream | None,
    token_rows: Table,
    pieces: Pieces,
    dialect: Dialect,
) -> Rows:
    """`survivors` is a third request, which lists the tokens that the sampler left."""
    entries = {
        position: entry
        for position in shared_positions(timed, again)
        if (entry := again.logprobs.get(position))
        # A server that tells the ids may have held the token's text back.
        and (timed.ids or entry.piece == timed.pieces[position])
        and entry.logprob is not None
    }
    rows = {table: partial_rows(table, len(entries)) for table in _TABLES}
    rows["revisions"]["token"] = rows["known_masks"]["token"] = token_rows[list(entries)]
    has_mask = dialect.logprobs == RAW_LOGPROBS and bool(timed.request.spec.grammar)
    masks = _Masks(timed, survivors, dialect.in_effect(timed.request)) if has_mask else None
    for index, (position, entry) in enumerate(entries.items()):
        top = _top_of(entry)
        masked = masks.at(position, top, rows["known_masks"][index]) if masks else []
        ids = [pieces[piece] if piece or piece == entry.piece else EOS_ID for piece in top.pieces]
        if entry.piece in top.pieces and not timed.pieces[position]:
            # A server may name an end-of-sequence token here, which has no text in the output.
            ids[top.pieces.index(entry.piece)] = pieces[b""]
        probe = rows["revised_probes"][index]
        probe["logprob"] = max(min(entry.logprob or 0, 0), -1e30)
        if entry.piece in top.pieces:
            probe["rank"] = top.pieces.index(entry.piece) + 1
        if ids:
            probe["best_logprob"] = top.logprobs[0]
            probe["wanted_id"] = ids[0] if masked and masked[0] else -1
        # The three lists of a local run hold one long one here.
        listed: dict[str, Any] = {
            "id": ids,
            "logprob": top.logprobs,
            "allowed": np.logical_not(masked) if masked else np.ones(len(ids)),
        }
        for name, values in listed.items():
            column = rows["revised_distributions"][f"candidate_{name}"][index]
            column.flat[: min(len(ids), column.size)] = values[: math.prod(CANDIDATES)]
    if not has_mask:
        del rows["known_masks"]
    elif not dialect.samples_first:
        rows["known_masks"]["rejected"] = -1
    return rows


def _top_of(entry: Logprob) -> _Top:
    # vLLM gives a masked token -9999.
    known = [
        (top.logprob, top.piece) for top in entry.top_logprobs or () if top.logprob is not None
    ]
    ranked = sorted((top for top in known if top[0] > -9999), key=lambda pair: -pair[0])
    logprobs = np.minimum([logprob for logprob, _ in ranked], 0.0)
    return _Top([piece for _, piece in ranked], logprobs)


class _Masks:
    """Which of the likeliest tokens the grammar must have masked. Others may have been too."""

    def __init__(self, timed: Stream, survivors: Stream | None, spec: RunSpec) -> None:
        self._deadline = time.monotonic() + CHECK_SECONDS
        assert spec.grammar
        self._pieces, self._params = timed.pieces, spec.sampling.params
        # Otherwise the sampler does not see the tokens in the order of their logprobs.
        is_basic = set(stages_on(spec.sampling)) <= set(SAMPLER_STAGES)
        self._keeps_the_order = is_basic and not spec.min_tokens
        self._language: Language | None = language_of(spec.grammar.format, spec.grammar.text)
        # The grammar does not hold for reasoning, nor for a call of a tool.
        self._unread = timed.reasoning_length
        self._is_free = timed.calls_a_tool
        self._state = self._language.start if self._language else None
        self._position = 0
        self._survivors = {
            position: [top.piece for top in entry.top_probs]
            for position in (shared_positions(timed, survivors) if survivors else ())
            if survivors and (entry := survivors.logprobs.get(position)) and entry.top_probs
        }
        self._follows_its_grammar = self._can_follow(timed)

    def _can_follow(self, timed: Stream) -> bool:
        """A server that ignored the grammar masked nothing."""
        answer = timed.answer.decode(errors="ignore")
        return not self._language or self._language.judge(answer, False).valid is not False

    def at(self, position: int, top: _Top, row: Any) -> list[bool]:
        """Positions come in order. This also fills in the position's row of `known_masks`."""
        self._read_up_to(position)
        masked = [False] * len(top.pieces)
        if self._unread <= 0 and not self._is_free and self._follows_its_grammar and top.pieces:
            by_sampler, rejected = self._shown_by_the_sampler(position, top)
            chosen = self._pieces[position]
            masked = [
                piece != chosen and (piece in by_sampler or self._is_barred(piece))
                for piece in top.pieces
            ]
            row["rejected"] = -1 if rejected is None else rejected
        row["masked_probability"] = min(1, sum(compress(np.exp(top.logprobs), masked)))
        return masked

    def _read_up_to(self, position: int) -> None:
        text = b"".join(self._pieces[self._position : position])
        if self._language:
            answer = text[max(0, self._unread) :]
            try:
                self._state = self._after(answer.decode(errors="ignore"))
            except TimeoutError:
                self._state = None
        self._position, self._unread = position, self._unread - len(text)

    def _is_barred(self, piece: bytes) -> bool:
        if not self._language or self._state is None:
            return False
        if not piece:
            return not self._language.is_complete(self._state)
        # Of part of a character nothing is known.
        text = piece.decode(errors="replace").partition("\ufffd")[0]
        with suppress(TimeoutError):
            return self._after(text) is None
        return False

    def _after(self, text: str) -> Any:
        """Once the time is up, fewer tokens are known to be masked, which is still a bound."""
        assert self._language
        return self._language.after(self._state, text, self._deadline)

    def _shown_by_the_sampler(self, position: int, top: _Top) -> tuple[list[bytes], bool | None]:
        """The tokens that were passed over for less likely ones, and if a draw was rejected."""
        is_greedy = not self._params.temperature
        left = [self._pieces[position]] if is_greedy else self._survivors.get(position)
        if not left or not self._keeps_the_order:
            return [], None
        # Every stage keeps the likeliest tokens, so only the mask leaves a gap among them.
        ranks = [top.pieces.index(one) if one in top.pieces else len(top.pieces) for one in left]
        reach = max(max(ranks), _fewest_left(top.logprobs, self._params))
        passed_over = [piece for piece in top.pieces[:reach] if piece not in left]
        return passed_over, bool(passed_over)


def _fewest_left(logprobs: Table, params: SamplingParams) -> int:
    """With no mask. The tokens that are not listed could only add to them."""
    counts = stage_counts(logprobs, params, SamplerRule(ORDERS["llama.cpp"], "exact"), slack=-1)
    likely_enough = np.count_nonzero(weights(logprobs, params.temperature) > _SURELY_LISTED)
    return min(*counts.values(), int(likely_enough))
