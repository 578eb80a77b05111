"""What became of the answers: in words, and as marks where two outputs differ."""

import re
from difflib import SequenceMatcher

from decodescope.formatting import (
    ABSENT,
    common_prefix_length,
    counted,
    excerpt,
    format_number,
    format_percent,
    show_spaces,
)
from decodescope.presentation.blocks import Span
from decodescope.session.records import CUT_OFF
from decodescope.studies.answers.result import (
    Agreement,
    Answers,
    GrammarChange,
    Output,
    Share,
    ShareChange,
    TokenAgreement,
)

SHARE_LABELS = {"valid": "Valid", "cut_off": "Cut off", "matches_reference": "Match the reference"}
SHARE_COLUMNS = {
    "Outputs": (
        "Counted among the outputs that finished. A valid output satisfies its grammar, or the "
        "other side's grammar if it had none."
    ),
    "Baseline": "The share in the baseline, with its 95% confidence interval.",
    "Variant": "The share in the variant, with its 95% confidence interval.",
    "Gained": "The number of requests for which this is true only in the variant.",
    "Lost": "The number of requests for which this is true only in the baseline.",
    "p-value": (
        "The chance that luck alone splits gained and lost this unevenly (McNemar's exact test)."
    ),
}
_ENDINGS = {None: "did not end", "error": "failed"} | dict.fromkeys(CUT_OFF, "cut off")
_CONTEXT_CHARACTERS = 40
_WORDS = re.compile(r"\w+|\s+|.")
# Of a text that is cut short: the most characters of one stretch, and of the whole.
_STRETCH, _WHOLE = 300, 1200


def format_share_change(change: ShareChange) -> list[str]:
    """One cell for each of SHARE_COLUMNS after the first."""
    counts = [ABSENT if count is None else f"{count:,}" for count in (change.gained, change.lost)]
    shares = map(_format_share, (change.base, change.variant))
    return [*shares, *counts, format_number(change.p_value)]


def _format_share(share: Share) -> str:
    low, high = map(format_percent, share.interval)
    return f"{share.count:,} of {share.total:,}, {format_percent(share.share)} ({low} to {high})"


def describe_output(output: Output) -> str:
    words = [_ENDINGS.get(output.finish_reason, "ended")]
    if output.valid is not None:
        words.append("valid" if output.valid else "not valid")
    if output.matches_reference is not None:
        words.append(f"{'matches' if output.matches_reference else 'differs from'} the reference")
    return ", ".join(words)


def describe_answers(answers: Answers) -> dict[str, str]:
    if answers.requests == 1:
        before, after = map(describe_output, (answers.outputs[0].base, answers.outputs[0].variant))
        if before != after:
            return {"Answer": f"{before} → {after}"}
        return {"Answer": f"still {after}"} if answers.outputs[0].variant.valid is False else {}
    changes = [
        f"{SHARE_LABELS[name].lower()}: {format_percent(change.base.share)} → "
        f"{format_percent(change.variant.share)}"
        for name, change in answers.shares.items()
    ]
    return {
        "Answers": "; ".join(
            [f"{answers.differing:,} of {answers.requests:,} outputs differ", *changes]
        )
    }


def describe_grammar_change(change: GrammarChange) -> str:
    if change.changes_language:
        return "This grammar is patched, so it can allow other outputs than yours."
    return "This grammar may not accept the same texts as yours; that was not checked."


def describe_agreement(agreement: Agreement) -> dict[str, str]:
    changed = sum(not token.same_top for token in agreement.per_token)
    tokens = counted(agreement.tokens, "token")
    tokens = f"the first {tokens}" if agreement.is_partial else tokens
    if agreement.mean_kl is None:
        tokens += ". Each request counts only up to its first difference, so this is rough"
        kl = (
            f"at least {format_number(agreement.mean_kl_at_least)} nats per token. Sessions record "
            "only their top tokens, so run both again for the exact figure"
        )
    else:
        kl = f"{format_number(agreement.mean_kl)} nats per token, over the whole vocabulary"
    facts = {
        "Top-1 agreement": (
            f"{format_percent(agreement.top1)}: the top token changed at {changed:,} of {tokens}"
        ),
        "KL divergence": kl,
    }
    if agreement.worst.divergence:
        facts["Worst token"] = describe_token(agreement, agreement.worst)
    return facts


def describe_token(agreement: Agreement, token: TokenAgreement) -> str:
    before = "".join(
        earlier.text
        for earlier in agreement.per_token
        if earlier.request == token.request and earlier.position < token.position
    )
    after = f", after `{show_spaces(before[-_CONTEXT_CHARACTERS:])}`" if before else ""
    bound = "at least " if token.kl is None else ""
    return (
        f"Token {token.position:,} of request {token.request:,}{after}: "
        f"{bound}{format_number(token.divergence)} nats. The baseline wanted "
        f"`{show_spaces(token.base_top)}` ({format_percent(token.base_top_probability)}), and the "
        f"variant `{show_spaces(token.top)}` ({format_percent(token.top_probability)})."
    )


def mark_differences(before: str, after: str) -> tuple[list[Span], list[Span]]:
    """Each text in stretches, of which those that the other lacks are marked."""
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    start = common_prefix_length(old, new)
    left, right = [Span("".join(old[:start]), False)], [Span("".join(new[:start]), False)]
    old, new = old[start:], new[start:]
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old, new
    ).get_opcodes():
        removed, added = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
        # A space that two unlike phrases share would only break their marks up.
        is_marked = kind != "equal" or (removed == " " and old[old_end:] != new[new_end:])
        _append(left, Span(removed, is_marked))
        _append(right, Span(added, is_marked))
    return [span for span in left if span.text], [span for span in right if span.text]


def cut_short(spans: list[Span]) -> list[Span]:
    """For a terminal or a page."""
    kept: list[Span] = []
    for span in spans:
        if sum(len(earlier.text) for earlier in kept) >= _WHOLE:
            return [*kept, Span("…", False)]
        kept.append(span._replace(text=excerpt(span.text, _STRETCH)))
    return kept


def _append(spans: list[Span], span: Span) -> None:
    if spans[-1].is_marked == span.is_marked:
        spans[-1] = span._replace(text=spans[-1].text + span.text)
    elif span.text:
        spans.append(span)
