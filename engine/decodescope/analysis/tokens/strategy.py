"""What a strategy that avoids the full mask saved, and what it changed."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.statistics import percentiles, spread
from decodescope.session.records import GrammarCheck
from decodescope.session.session import Session


class StrategyReport(NamedTuple):
    name: str
    misses: int
    miss_rate: float | None
    # Tokens that needed the full mask: the misses, and those with too many survivors to check.
    full_masks: int
    # Means a token. All but the first come from the untimed pass.
    mask_ms: float | None
    mask_first_ms: float | None
    saved_ms: float | None
    shift_mean: float | None
    shift_max: float | None


def strategy_report(session: Session) -> StrategyReport | None:
    """None under mask-first, against which the others are measured."""
    grammar, tokens = session.info.spec.grammar, session.tokens
    if not grammar or grammar.strategy == "mask-first" or not session.info.observed.decisions:
        return None
    held = tokens["check"] != GrammarCheck.FREE
    tokens, revised = tokens[held], session.probes[held[: len(session.probes)]]
    if np.isnan(revised["full_mask_ms"]).any():
        revised = revised[:0]
    spent, full = spread(tokens["mask_ms"]).mean_ms, spread(revised["full_mask_ms"]).mean_ms
    wide = int(np.count_nonzero(tokens["check"] == GrammarCheck.TOO_MANY))
    checked = np.count_nonzero(held) - wide
    shift = percentiles(revised["shift"].astype(float))
    misses = int(np.count_nonzero(tokens["check"] == GrammarCheck.MISS))
    return StrategyReport(
        name=grammar.strategy,
        misses=misses,
        miss_rate=float(misses / checked) if checked else None,
        full_masks=misses + wide,
        mask_ms=spent,
        mask_first_ms=full,
        saved_ms=None if full is None or spent is None else full - spent,
        shift_mean=shift["mean"],
        shift_max=shift["max"],
    )
