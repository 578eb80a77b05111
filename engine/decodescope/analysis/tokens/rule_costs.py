"""A GBNF's or Lark grammar's rules: where each was at work, and which are proved to be costly."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from decodescope.analysis.timing.stages import has_mask_times
from decodescope.analysis.tokens.distortion import distortion
from decodescope.analysis.tokens.places import held_pieces
from decodescope.grammar.gbnf.active_rules import RuleReader, rule_reader, shared_out
from decodescope.session.session import Session

# Following a grammar in Python takes some microseconds a character at best.
MAX_TOKENS = 20_000
_SECONDS = 1.5
# A smaller saving is too close to the noise of a busy machine to accuse a rule.
_LEAST_SAVED = 0.25
# More would be shown as 100%.
_MOST_SAVED = 0.999
# The runs whose grammars took longer, by their starts: a live run is a new session in each frame.
_given_up: set[datetime] = set()


class RuleCost(NamedTuple):
    name: str
    # Its first and last line in the grammar's text, from 1.
    lines: tuple[int, int]
    # Those at which it was at work, the costliest first.
    tokens: list[int]
    # Its part of those tokens' time. The fault may lie in any rule that led there.
    mask_ms: float | None
    # Of the mask time; or, where that is not known, of the distortion.
    share: float | None
    # A lower bound, from a server.
    bits: float | None
    # Of the grammar engine's time, what a rewrite of it was measured to save.
    saved_share: float | None


class ProvedRewrite(NamedTuple):
    # The first line of each rule that it needs. Empty if they were not singled out.
    lines: dict[str, int]
    saved_share: float


def proved_rewrites(session: Session) -> list[ProvedRewrite]:
    """The one that saved the most comes first."""
    by_kind: dict[bytes, ProvedRewrite] = {}
    for kind, rule, line, saved_share in session.tables["rewrites"].tolist():
        if saved_share >= _LEAST_SAVED:
            lines = by_kind.setdefault(kind, ProvedRewrite({}, min(saved_share, _MOST_SAVED))).lines
            lines |= {rule.decode(errors="replace"): line} if rule else {}
    return sorted(by_kind.values(), key=lambda rewrite: -rewrite.saved_share)


def by_rule(session: Session, tokens: slice = slice(None)) -> list[RuleCost]:
    """Of the first MAX_TOKENS of these tokens. Those proved costly come first, the rest as written.

    There are none for a grammar that is too ambiguous to follow in time.
    """
    grammar = session.info.spec.grammar
    if not grammar or is_too_slow_to_follow(session):
        return []
    if not (reader := rule_reader(grammar.format, grammar.text)):
        return []
    first, end, _ = tokens.indices(len(session.tokens))
    tokens = slice(first, min(end, first + MAX_TOKENS))
    # The findings, the editor and the Grammar tab all ask for the same.
    if (key := (by_rule, tokens.start, tokens.stop)) not in session.memo:
        try:
            session.memo[key] = _rule_costs(session, reader, tokens)
        except TimeoutError:
            _given_up.add(session.info.started)
            return []
    return list(session.memo[key])


def is_too_slow_to_follow(session: Session) -> bool:
    """Whether `by_rule` has given up on this session."""
    return session.info.started in _given_up


def _rule_costs(session: Session, reader: RuleReader, tokens: slice) -> list[RuleCost]:
    active = _active_rules(session, reader, tokens)
    times, bits = session.tokens["mask_ms"][tokens], distortion(session, tokens).least_bits
    # Unknown tokens only lower a bound, but would make an exact sum wrong.
    is_known = ~np.isnan(bits)
    has_bits = is_known.all() if session.info.observed.whole_distributions else is_known.any()
    is_timed = has_mask_times(session)
    times, bits = np.nan_to_num(times.astype(float)), np.nan_to_num(bits)
    mask_ms, own_bits = (shared_out(active, costs.tolist()) for costs in (times, bits))
    costs, totals = (times, mask_ms) if is_timed else (bits, own_bits)
    members: dict[str, list[int]] = {name: [] for name in totals}
    for token in np.argsort(-costs, kind="stable").tolist():
        for name in active[token]:
            members[name].append(tokens.start + token)
    whole = float(costs.sum())
    saved = {
        name: rewrite.saved_share
        for rewrite in reversed(proved_rewrites(session))
        for name in rewrite.lines
        if name in reader.lines
    }
    names = sorted({*totals, *saved}, key=lambda name: (-saved.get(name, 0), reader.lines[name]))
    return [
        RuleCost(
            name,
            lines=reader.lines[name],
            tokens=members.get(name, []),
            mask_ms=mask_ms.get(name, 0) if is_timed else None,
            share=totals.get(name, 0) / whole if whole else None,
            bits=own_bits.get(name, 0) if has_bits else None,
            saved_share=saved.get(name),
        )
        for name in names
    ]


def _active_rules(session: Session, reader: RuleReader, tokens: slice) -> list[Sequence[str]]:
    active: list[Sequence[str]] = [()] * (tokens.stop - tokens.start)
    deadline = time.monotonic() + _SECONDS
    for request in np.unique(session.tokens["request"][tokens]).tolist():
        if session.spec_of(request).grammar != session.info.spec.grammar:
            continue
        own = session.tokens_by_request[request]
        own = own[own < tokens.stop]
        pieces = session.pieces(session.tokens["id"][own])
        free, held = held_pieces(session, request, pieces)
        # The first of these is what the last free token holds of the grammar's text.
        rules = reader.active(held, deadline)[1:]
        for token, names in zip(own[free:].tolist(), rules, strict=False):
            if token >= tokens.start:
                active[token - tokens.start] = names
    return active
