"""What a grammar did to the output, and where it spent its time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.timing.stages import has_mask_times
from decodescope.analysis.tokens.places import token_places
from decodescope.session.records import GrammarCheck, Table
from decodescope.session.session import Session, cached

# A token is unlikely if the model gave it less than one chance in ten.
UNLIKELY_BITS = math.log2(10)


class Distortion(NamedTuple):
    """One value a token. NaN, -1 or "" where the full mask is not known."""

    # −log₂ of the probability that the grammar allowed.
    bits: NDArray[np.float64]
    # The model's likeliest token, where the grammar masked it.
    wanted: NDArray[np.int32]
    # For an unlikely token, "grammar" or "draw": whichever accounts for more of its surprise.
    odd_by: NDArray[np.str_]
    # Whether the grammar allowed this token alone.
    forced: NDArray[np.bool_]
    # The same as `bits`; or from a server, what the likeliest tokens alone account for.
    least_bits: NDArray[np.float64]


class PlaceStats(NamedTuple):
    place: str
    tokens: int
    mask_ms: float | None
    mask_share: float | None
    slowest_token: int
    # None unless the full mask is known for all of its tokens.
    bits: float | None
    overridden: int | None
    forced: int | None
    most_distorted_token: int | None
    # Over those of its tokens of which anything is known.
    least_bits: float | None


class DistortionTotals(NamedTuple):
    bits: float
    overridden: int
    odd_by_grammar: int
    odd_by_draw: int
    forced: int
    forced_forward_ms: float


class KnownMasks(NamedTuple):
    """What a server's likeliest tokens show of its grammar. It may have masked more."""

    # Those that have logprobs.
    tokens: int
    least_bits: float
    overridden: int
    # The first draws that broke the grammar, of so many. None unless it samples first.
    rejections: int | None
    draws: int


def _known_rows(session: Session) -> tuple[Table, Table]:
    """Those that are of the session's range, and their tokens' rows in it."""
    rows = session.tables["known_masks"]
    tokens = rows["token"] - (session.first_token or 0)
    inside = (tokens >= 0) & (tokens < len(session.tokens))
    return rows[inside], tokens[inside]


@cached
def _least_bits(session: Session) -> NDArray[np.float64]:
    (rows, tokens), bits = _known_rows(session), np.full(len(session.tokens), np.nan)
    # The token that was put out was allowed, whatever rounding has left of the rest.
    chosen = np.exp(session.probes["logprob"][tokens].astype(float))
    allowed = np.maximum(1 - rows["masked_probability"].astype(float), chosen)
    bits[tokens] = np.abs(np.log2(allowed.clip(1e-300, 1)))
    return bits


@cached
def known_masks(session: Session) -> KnownMasks | None:
    rows, tokens = _known_rows(session)
    if not len(rows):
        return None
    draws = int(np.count_nonzero(rows["rejected"] >= 0))
    return KnownMasks(
        tokens=len(rows),
        least_bits=float(np.nansum(_least_bits(session))),
        overridden=int(np.count_nonzero(session.probes["wanted_id"][tokens] >= 0)),
        rejections=int(np.count_nonzero(rows["rejected"] > 0)) if draws else None,
        draws=draws,
    )


def distortion(session: Session, tokens: slice = slice(None)) -> Distortion:
    return _whole_distortion(session) if tokens == slice(None) else _distortion(session, tokens)


@cached
def _whole_distortion(session: Session) -> Distortion:
    return _distortion(session, slice(None))


def _distortion(session: Session, tokens: slice) -> Distortion:
    count, probes = len(session.tokens[tokens]), session.probes[tokens]
    if not len(probes):
        return Distortion(
            np.full(count, np.nan),
            np.full(count, -1, np.int32),
            np.full(count, ""),
            np.zeros(count, bool),
            np.full(count, np.nan),
        )
    bits = np.abs(probes["allowed_logprob"].astype(float)) / math.log(2)
    surprise = -probes["logprob"].astype(float) / math.log(2)
    wanted, best = probes["wanted_id"], probes["best_allowed_logprob"]
    # The likeliest allowed token is no bad luck, however unsure the model was.
    likeliest = probes["logprob"] >= best
    by_grammar = np.where(likeliest, wanted >= 0, bits >= surprise - bits)
    unlikely = (surprise > UNLIKELY_BITS) & ~np.isnan(bits)
    unlikely &= session.tokens["check"][tokens] != GrammarCheck.FREE
    odd_by = np.select([unlikely & by_grammar, unlikely & ~likeliest], ["grammar", "draw"], "")
    least = bits if session.info.observed.whole_distributions else _least_bits(session)[tokens]
    return Distortion(bits, wanted, odd_by, probes["allowed_count"] == 1, least)


@cached
def distortion_totals(session: Session) -> DistortionTotals | None:
    effect = distortion(session)
    if not len(effect.bits) or np.isnan(effect.bits).any():
        return None
    steps = session.steps[session.tokens["step"][effect.forced]]
    # The prefill is needed whatever the first token is; a step's tokens own a share each.
    sharing = np.bincount(session.tokens["step"])[session.tokens["step"][effect.forced]]
    saved = np.where(steps["prefill"], 0, steps["forward_ms"] / sharing).sum()
    return DistortionTotals(
        bits=float(effect.bits.sum()),
        overridden=int((effect.wanted >= 0).sum()),
        odd_by_grammar=int((effect.odd_by == "grammar").sum()),
        odd_by_draw=int((effect.odd_by == "draw").sum()),
        forced=int(effect.forced.sum()),
        forced_forward_ms=float(saved),
    )


def by_place(
    session: Session, tokens: slice = slice(None), most: int | None = None
) -> list[PlaceStats]:
    """The `most` costliest, or all, with the costliest first."""
    if not (places := token_places(session, tokens)):
        return []
    names = list(dict.fromkeys(places))
    numbering = {name: number for number, name in enumerate(names)}
    numbers = np.fromiter(map(numbering.__getitem__, places), np.intp, len(places))
    groups, first = _Groups(numbers), tokens.indices(len(session.tokens))[0]
    effect, times = distortion(session, tokens), session.tokens["mask_ms"][tokens]
    mask_ms, whole_ms = groups.sums(times), np.nansum(times)
    is_timed, bits = has_mask_times(session), groups.sums(effect.bits)
    is_known, is_missing = ~np.isnan(bits), np.isnan(effect.least_bits)
    is_exact = session.info.observed.whole_distributions
    is_bounded = is_known if is_exact else is_known | (groups.sums(~is_missing) > 0)
    least_bits = groups.sums(np.where(is_missing, 0, effect.least_bits))
    costs = np.where(is_timed & (mask_ms != 0), mask_ms, np.where(is_bounded, least_bits, 0))
    shown = np.argsort(-costs, kind="stable")[:most]

    def column(values: Table, is_present: Table | bool = True) -> list[Any]:
        present = np.broadcast_to(is_present, len(names))[shown]
        return list(np.where(present, values[shown].astype(object), None))  # type: ignore[call-overload]

    columns = (
        [names[number] for number in shown.tolist()],
        column(groups.sizes),
        column(mask_ms, is_timed),
        column(mask_ms / (whole_ms or 1), bool(whole_ms)),
        column(first + groups.largest(times)),
        column(bits, is_known),
        column(groups.sums(effect.wanted >= 0).astype(int), is_bounded),
        column(groups.sums(effect.forced).astype(int), is_known),
        column(first + groups.largest(effect.least_bits), is_bounded),
        column(least_bits, is_bounded),
    )
    return list(map(PlaceStats, *columns))


class _Groups:
    """Figures for each group of tokens, given the number of each token's group."""

    def __init__(self, numbers: NDArray[np.intp]) -> None:
        self._numbers, self.sizes = numbers, np.bincount(numbers)

    def sums(self, values: Table) -> Table:
        return np.bincount(self._numbers, values)

    def largest(self, values: Table) -> NDArray[np.intp]:
        """The first token that has its group's largest value. NaN counts as the smallest."""
        values, tops = np.fmax(values, -np.inf), np.full(len(self.sizes), -np.inf)
        np.maximum.at(tops, self._numbers, values)
        at_the_top = np.flatnonzero(values == tops[self._numbers])
        firsts = np.full(len(self.sizes), len(values))
        np.minimum.at(firsts, self._numbers[at_the_top], at_the_top)
        return firsts


@cached
def is_constrained(session: Session) -> NDArray[np.bool_]:
    """For each token, whether a grammar held it."""
    has_grammar = np.zeros(len(session.requests), bool)
    has_grammar[[request for own in session.grammars.values() for request in own]] = True
    is_started = session.tokens["check"] != GrammarCheck.FREE
    return np.asarray(has_grammar[session.tokens["request"]] & is_started)
