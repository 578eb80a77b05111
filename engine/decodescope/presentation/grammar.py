"""A run's grammar figures in words, the same in the terminal, the window and the report page."""

from decodescope.analysis.tokens.distortion import (
    PlaceStats,
    distortion,
    distortion_totals,
    is_constrained,
)
from decodescope.analysis.tokens.places import token_places
from decodescope.analysis.tokens.rule_costs import RuleCost, proved_rewrites
from decodescope.analysis.tokens.strategy import strategy_report
from decodescope.formatting import (
    ABSENT,
    counted,
    format_duration,
    format_narrow_percent,
    format_number,
    format_percent,
    format_token,
)
from decodescope.session.session import Session

PLACE_COLUMNS = {
    "Location": "The JSON path that was being generated, or a span of the output.",
    "Tokens": "The number of tokens generated there.",
    "Mask time": "The time that the grammar engine spent masking or checking those tokens.",
    "Share": "Its share of the run's mask time.",
    "Distortion (bits)": (
        "How far the grammar pushed the model from its own distribution: the sum of −log₂ of the "
        "probability on the allowed tokens. 0 means that it changed nothing."
    ),
    "Overridden": "Tokens at which the grammar blocked the model's top token.",
    "Forced": "Tokens at which the grammar allowed only one token.",
}
RULE_COLUMNS = {
    "Rule": "A rule of the grammar. Those proved to be slow come first, and the rest as written.",
    "Line": "Where the rule begins in the grammar.",
    "Saved by rewriting": (
        "The share of the grammar engine's time that a rewrite of this rule saved on this run's "
        "tokens. Rewrites are timed only after a run in which a GBNF was costly."
    ),
    "Tokens": "The number of tokens whose first character the rule could match.",
    "Distortion (bits)": "Each of those tokens' distortion, split evenly among its rules.",
}
UNLIKELY_CAUSES = {"grammar": "forced by the grammar", "draw": "sampled by chance"}


def format_bits(bits: float | None, is_exact: bool) -> str:
    return ABSENT if bits is None else f"{'' if is_exact else '≥ '}{bits:.2f}"


def hidden_place_columns(session: Session) -> list[int]:
    """Those that need stage times, if the session has none."""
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
        format_narrow_percent(place.mask_share),
        bits,
        *counts,
    ]


def format_rule(rule: RuleCost, session: Session) -> list[str]:
    return [
        rule.name,
        str(rule.lines[0]),
        format_percent(rule.saved_share),
        f"{len(rule.tokens):,}",
        format_bits(rule.bits, is_exact=session.info.observed.whole_distributions),
    ]


def describe_grammar_effects(session: Session) -> dict[str, str]:
    facts: dict[str, str] = {}
    count = int(is_constrained(session).sum())
    if not session.info.spec.grammar or not count:
        return facts
    if strategy := strategy_report(session):
        wide = strategy.full_masks - strategy.misses
        text = (
            f"{strategy.name} had to compute a full mask and sample again at {strategy.misses:,} "
            f"of {count - wide:,} tokens ({format_percent(strategy.miss_rate)})"
        )
        if wide:
            text += (
                f". At {wide:,} more, too many candidates were left to check one by one, so it "
                "used a full mask"
            )
        facts["Strategy"] = text
        if strategy.saved_ms is not None:
            facts["Versus mask-first"] = (
                f"{format_duration(strategy.mask_ms)} of grammar time per token, where mask-first "
                f"takes {format_duration(strategy.mask_first_ms)}. The sampling distribution "
                f"differs from mask-first's by {format_narrow_percent(strategy.shift_mean)} on "
                f"average and {format_narrow_percent(strategy.shift_max)} at most (total "
                "variation distance)"
            )
    if len(session.tables["rewrites"]) and not proved_rewrites(session):
        facts["Slow rules"] = "none found: no rewrite that was timed made the grammar much faster"
    if whole := distortion_totals(session):
        facts["Distortion"] = (
            f"{format_number(whole.bits)} bits. The grammar blocked the model's top token at "
            f"{whole.overridden:,} of {count:,} tokens"
        )
        facts["Unlikely tokens"] = (
            f"{whole.odd_by_grammar:,} forced by the grammar and {whole.odd_by_draw:,} sampled by "
            "chance had a probability under 10%"
        )
        if whole.forced:
            facts["Forced tokens"] = (
                f"the grammar allowed only one token at {counted(whole.forced, 'position')}, whose "
                f"forward passes took {format_duration(whole.forced_forward_ms)}"
            )
    return facts


def overrides(session: Session, most: int, tokens: slice = slice(None)) -> dict[int, list[str]]:
    """The tokens that the grammar bent most: each one's place, text, wanted token and bits."""
    effect, rows = distortion(session, tokens), {}
    first, places = tokens.indices(len(session.tokens))[0], token_places(session, tokens)
    overridden = (effect.wanted >= 0).nonzero()[0]
    for at in overridden[(-effect.least_bits[overridden]).argsort(kind="stable")[:most]]:
        ids = session.tokens["id"][first + at], effect.wanted[at]
        texts = (format_token(session.piece(token)) for token in ids)
        rows[first + int(at)] = [
            places[at],
            *texts,
            format_bits(effect.least_bits[at], session.info.observed.whole_distributions),
        ]
    return rows
