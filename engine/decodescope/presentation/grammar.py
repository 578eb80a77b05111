"""A run's grammar figures in words, the same in the terminal, the window and the report page."""

from decodescope.analysis.tokens.distortion import PlaceStats, distortion, distortion_totals
from decodescope.analysis.tokens.places import token_places
from decodescope.analysis.tokens.rule_costs import RuleCost
from decodescope.analysis.tokens.strategy import strategy_report
from decodescope.formatting import (
    ABSENT,
    format_duration,
    format_number,
    format_percent,
    format_token,
)
from decodescope.session.records import GrammarCheck
from decodescope.session.session import Session

PLACE_COLUMNS = {
    "Place": "The JSON path being written, or a span of the text.",
    "Tokens": "The tokens chosen there.",
    "Mask time": "The engine's time on those tokens' masks or checks.",
    "Share": "Of all the mask time.",
    "Distortion (bits)": "The sum of −log₂ (the probability that the grammar allowed).",
    "Overridden": "Tokens at which the grammar masked the model's likeliest token.",
    "Forced": "Tokens that were the only one allowed.",
}
RULE_COLUMNS = {
    "Rule": "A token's cost is split evenly among the rules that could take its first character.",
    "Line": "Where the rule begins in the grammar.",
    "Tokens": "The tokens at which it was at work.",
    "Mask time": "Its part of the engine's time on those tokens.",
    "Share": "Of all the mask time; or, from a server, of the distortion.",
    "Distortion (bits)": "Its part of those tokens' distortion.",
}
UNLIKELY_CAUSES = {"grammar": "forced by the grammar", "draw": "an unlucky draw"}


def format_bits(bits: float | None, is_exact: bool) -> str:
    return ABSENT if bits is None else f"{'' if is_exact else '≥ '}{bits:.2f}"


def hidden_place_columns(session: Session) -> list[int]:
    """Those that a server's run never has."""
    names = () if session.info.observed.stage_times else ("Mask time", "Share", "Forced")
    return [list(PLACE_COLUMNS).index(name) for name in names]


def format_place(place: PlaceStats) -> list[str]:
    counts = (
        ABSENT if count is None else f"{count:,}" for count in (place.overridden, place.forced)
    )
    bits = format_bits(place.least_bits, is_exact=place.bits is not None)
    return [
        place.place,
        f"{place.tokens:,}",
        format_duration(place.mask_ms),
        format_percent(place.mask_share),
        bits,
        *counts,
    ]


def format_rule(rule: RuleCost, session: Session) -> list[str]:
    return [
        rule.name,
        str(rule.lines[0]),
        f"{len(rule.tokens):,}",
        format_duration(rule.mask_ms),
        format_percent(rule.share),
        format_bits(rule.bits, is_exact=not session.info.server),
    ]


def describe_grammar_effects(session: Session) -> dict[str, str]:
    facts: dict[str, str] = {}
    count = int((session.tokens["check"] != GrammarCheck.FREE).sum())
    if not session.info.spec.grammar or not count:
        return facts
    if strategy := strategy_report(session):
        wide = strategy.full_masks - strategy.misses
        text = f"{strategy.name} missed at {strategy.misses:,} of {count - wide:,} tokens"
        text += f" ({format_percent(strategy.miss_rate)})"
        if wide:
            text += f"; {wide:,} more had too many survivors, and got the full mask"
        facts["Strategy"] = text
        if strategy.saved_ms is not None:
            facts["Against mask-first"] = (
                f"{format_duration(strategy.mask_ms)} a token instead of "
                f"{format_duration(strategy.mask_first_ms)}; the distribution moved by "
                f"{format_percent(strategy.shift_mean)} on average, "
                f"and {format_percent(strategy.shift_max)} at most"
            )
    if whole := distortion_totals(session):
        facts["Distortion"] = (
            f"{format_number(whole.bits)} bits; the model's first choice was masked at "
            f"{whole.overridden:,} of {count:,} tokens"
        )
        facts["Unlikely tokens"] = (
            f"{whole.odd_by_grammar:,} forced by the grammar, "
            f"{whole.odd_by_draw:,} by an unlucky draw"
        )
        facts["Fully forced"] = (
            f"{whole.forced:,} tokens, whose forward passes took "
            f"{format_duration(whole.forced_forward_ms)}"
        )
    return facts


def overrides(session: Session, most: int, tokens: slice = slice(None)) -> dict[int, list[str]]:
    """The tokens that the grammar bent most: each one's place, text, wanted token and bits."""
    effect, spelled = distortion(session, tokens), {}
    first, places = tokens.indices(len(session.tokens))[0], token_places(session, tokens)
    overridden, is_exact = (effect.wanted >= 0).nonzero()[0], not session.info.server
    for at in sorted(overridden, key=lambda token: -effect.least_bits[token])[:most]:
        ids = session.tokens["id"][first + at], effect.wanted[at]
        texts = (format_token(session.piece(token)) for token in ids)
        spelled[first + int(at)] = [
            places[at],
            *texts,
            format_bits(effect.least_bits[at], is_exact),
        ]
    return spelled
