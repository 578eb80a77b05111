"""What a grammar did to the output, and where it spent its time."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def by_place(session: Session, tokens: slice = slice(None)) -> list[PlaceStats]:
    """The costliest first."""
    first = tokens.indices(len(session.tokens))[0]
    members: dict[str, list[int]] = {}
    for index, place in enumerate(token_places(session, tokens)):
        members.setdefault(place, []).append(index)
    effect, times = distortion(session, tokens), session.tokens["mask_ms"][tokens]
    whole_ms, places = np.nansum(times), []
    for place, own in members.items():
        known, least = not np.isnan(effect.bits[own]).any(), effect.least_bits[own]
        is_bounded = known or bool(session.info.server and not np.isnan(least).all())
        places.append(
            PlaceStats(
                place,
                tokens=len(own),
                mask_ms=float(times[own].sum()) if session.info.observed.stage_times else None,
                mask_share=float(times[own].sum() / whole_ms) if whole_ms else None,
                slowest_token=first + own[times[own].argmax()],
                bits=float(effect.bits[own].sum()) if known else None,
                overridden=int((effect.wanted[own] >= 0).sum()) if is_bounded else None,
                forced=int(effect.forced[own].sum()) if known else None,
                most_distorted_token=first + own[np.nanargmax(least)] if is_bounded else None,
                least_bits=float(np.nansum(least)) if is_bounded else None,
            )
        )
    return sorted(places, key=lambda place: -(place.mask_ms or place.least_bits or 0))
