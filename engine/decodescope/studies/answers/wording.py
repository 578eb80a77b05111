"""What became of the answers, in words."""

from decodescope.formatting import ABSENT, counted, format_number, format_percent, show_spaces
from decodescope.studies.answers.result import (
    CUT_OFF,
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
    "Outputs": "Of those that ended. A valid one satisfies its grammar, or the other side's if it "
    "had none.",
    "Base": "The share, and its 95% interval.",
    "Variant": "The same, under the variant.",
    "Gained": "The requests of which this holds under the variant alone.",
    "Lost": "The requests of which this holds under the base alone.",
    "p": "The chance of so uneven a split of gained and lost by luck, by McNemar's exact test.",
}
_ENDINGS = {None: "did not end", "error": "failed"} | dict.fromkeys(CUT_OFF, "cut off")
_CONTEXT_CHARACTERS = 40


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
        words.append(f"{'matches' if output.matches_reference else 'unlike'} the reference")
    return ", ".join(words)


def describe_answers(answers: Answers) -> dict[str, str]:
    if answers.requests == 1:
        before, after = map(describe_output, (answers.outputs[0].base, answers.outputs[0].variant))
        return {} if before == after else {"Answer": f"{before} → {after}"}
    changes = [
        f"{SHARE_LABELS[name].lower()}: {format_percent(change.base.share)} → "
        f"{format_percent(change.variant.share)}"
        for name, change in answers.shares.items()
    ]
    return {
        "Answers": "; ".join([f"{answers.differing:,} of {answers.requests:,} differ", *changes])
    }


def describe_grammar_change(change: GrammarChange) -> str:
    if change.changes_language:
        return "Its language differs: this grammar does not allow the same texts as yours."
    return "Its language may differ: the two grammars were not checked to allow the same texts."


def describe_agreement(agreement: Agreement) -> dict[str, str]:
    changed = sum(not token.same_top for token in agreement.per_token)
    tokens = counted(agreement.tokens, "token")
    tokens = f"the first {tokens}" if agreement.is_partial else tokens
    if agreement.mean_kl is None:
        tokens += ". Each request counts only up to its first difference, so this is rough"
        kl = (
            f"at least {format_number(agreement.mean_kl_at_least)} nats a token. Sessions record "
            "only their likeliest tokens, so run both again for the exact figure"
        )
    else:
        kl = f"{format_number(agreement.mean_kl)} nats a token, over the whole vocabulary"
    facts = {
        "Top-1 agreement": f"{format_percent(agreement.top1)}: the likeliest token changed at "
        f"{changed:,} of {tokens}",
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
        f"Token {token.position:,} of request {token.request:,}{after}: {bound}"
        f"{format_number(token.divergence)} nats. The base wanted `{show_spaces(token.base_top)}` "
        f"({format_percent(token.base_top_probability)}), and the variant "
        f"`{show_spaces(token.top)}` ({format_percent(token.top_probability)})."
    )
