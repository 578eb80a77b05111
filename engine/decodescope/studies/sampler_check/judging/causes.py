"""Names a failure's likely cause: a known fault that fits the counts clearly better than others.

With that fault assumed, every row must pass and a chi-square test over all rows must accept it. No
other kind of fault may come within `_CLEAR_LEAD` of its chi-square.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import special

from decodescope.studies.sampler_check.checks import NOT_GREEDY
from decodescope.studies.sampler_check.judging.faults import (
    DrawnRow,
    Fault,
    fault_families,
    rounding_families,
)

NEIGHBOURS = "a row's result depends on the other rows of its batch"
# Draws a row again, in a batch of its own copies. None if it cannot.
Redraw: TypeAlias = Callable[[DrawnRow], NDArray[Any] | None]
# A fault whose chi-square over all the rows has less chance than this does not fit.
_MIN_FIT = 1e-3
# A lead in chi-square that makes one fault about 100 times as likely as another.
_CLEAR_LEAD = 9
# Rounding is done at many points, so it is also named if it leaves only this share of the error.
_MAX_LEFT = 0.3
# A row whose TVD may be this much by chance says nothing of rounding.
_MAX_NOISE = 0.1
# Past this, exp overflows in float32.
_LARGE_LOGIT = 88


class Diagnosis(NamedTuple):
    cause: str | None = None
    # Faults that fit about equally well.
    candidates: tuple[str, ...] = ()


def diagnose(failed: list[DrawnRow], passed: list[DrawnRow], redraw: Redraw | None) -> Diagnosis:
    """`failed` are the gravest first. A fault must also leave the other rows passing."""
    greedy = [row for row in failed if row.params.temperature == 0]
    fitting = _fitting_fault(failed, passed)
    if fitting.cause:
        return fitting
    if greedy:
        is_only_mixed = all(len({params.temperature for params in row.batch}) > 1 for row in greedy)
        cause = NOT_GREEDY + (" beside rows with other temperatures" if is_only_mixed else "")
        if all(row.judge().row("", row.counts).failures == ["repeat"] for row in greedy):
            cause += ": it draws among tied tokens"
        if len(greedy) == len(failed):
            return Diagnosis(cause)
        rest = ([row for row in rows if row.params.temperature] for rows in (failed, passed))
        if other := _fitting_fault(*rest).cause:
            return Diagnosis(f"{cause}; {other}")
    if fitting.candidates:
        return fitting
    if redraw and _passes_alone(failed[0], redraw):
        return Diagnosis(NEIGHBOURS)
    return Diagnosis(_rounding(failed) or _leak(failed, passed) or _overflow(failed, passed))


def _fitting_fault(failed: list[DrawnRow], passed: list[DrawnRow]) -> Diagnosis:
    misfits: dict[str, float] = {}
    roundings = rounding_families() if any(map(_is_precise, failed)) else ()
    for family in [*fault_families(failed + passed), *roundings]:
        for fault in family:
            if (misfit := _misfit(fault, failed, passed)) is not None:
                misfits[fault.description] = misfit
                break
    best = min(misfits.values(), default=0)
    close = tuple(name for name, misfit in misfits.items() if misfit < best + _CLEAR_LEAD)
    return Diagnosis(close[0]) if len(close) == 1 else Diagnosis(None, close)


def _is_precise(row: DrawnRow) -> bool:
    return row.judge().tvd(row.counts).tvd_limit < _MAX_NOISE


def _misfit(fault: Fault, failed: list[DrawnRow], passed: list[DrawnRow]) -> float | None:
    """Chi-square less its mean, or None if the fault does not explain the counts."""
    statistic = freedom = 0.0
    for rows in (failed, passed):
        explained = 0
        for row in rows:
            if (supposed := fault.suppose(row)) is None:
                continue
            judge = supposed.judge()
            if judge.row("", row.counts).failures:
                return None
            chi_square, row_freedom = judge.chi_square(row.counts)
            statistic, freedom = statistic + chi_square, freedom + row_freedom
            explained += 1
        if rows is failed and not explained:
            return None
        if freedom and special.chdtrc(freedom, statistic) < _MIN_FIT:
            return None
    return statistic - freedom


def _passes_alone(row: DrawnRow, redraw: Redraw) -> bool:
    """Whether a failure is gone, with draws enough that it would have shown."""
    if len(row.batch) == 1 or (counts := redraw(row)) is None:
        return False
    judge = row.judge()
    before, alone = judge.row("", row.counts), judge.row("", counts)
    strays_expected = before.outside_support / before.draws * alone.draws
    would_show = before.tvd > 2 * max(before.tvd_limit, alone.tvd_limit) or strays_expected > 20
    return would_show and not alone.failures


def _rounding(failed: list[DrawnRow]) -> str | None:
    """The one format whose rounding accounts for most of the error."""
    failed = list(filter(_is_precise, failed))
    errors = [row.judge().tvd(row.counts).tvd for row in failed]
    if not any(errors):
        return None

    def error_left(fault: Fault) -> float:
        return sum(
            (fault.suppose(row) or row).judge().tvd(row.counts).tvd ** 2 for row in failed
        ) / sum(error**2 for error in errors)

    best, other = sorted(
        min((error_left(fault) ** 0.5, fault.description) for fault in family)
        for family in rounding_families()
    )
    return best[1] if best[0] < min(_MAX_LEFT, other[0] / 2) else None


def _leak(failed: list[DrawnRow], passed: list[DrawnRow]) -> str | None:
    """Rare draws outside the valid tokens, where all the others are right."""
    strays = draws = 0
    for row in [*failed, *passed]:
        judge, inside = row.judge(), np.zeros_like(row.counts)
        inside[judge.valid] = row.counts[judge.valid]
        row_strays, row_draws = int((row.counts - inside).sum()), int(row.counts.sum())
        if row_strays > 2 + row_draws / 50 or not inside.any():
            return None
        # A leak may also land on a valid token, and stands out if that one is rare.
        if set(judge.row("", inside).failures) - {"token"}:
            return None
        if len(judge.valid) < len(inside):
            strays, draws = strays + row_strays, draws + row_draws
    if not strays:
        return None
    return f"a leak: about 1 draw in {draws / strays:,.0f} falls outside the valid tokens"


def _overflow(failed: list[DrawnRow], passed: list[DrawnRow]) -> str | None:
    def is_large(row: DrawnRow) -> bool:
        return bool(abs(row.logits.max()) > _LARGE_LOGIT)

    if all(map(is_large, failed)) and not all(map(is_large, passed)):
        return "it goes wrong on logits that are far from zero, as when exp overflows"
    return None
