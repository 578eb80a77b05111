"""What is known to make a grammar costly, and what this run's stack can do about it."""

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.tokens.rule_costs import proved_rewrites
from decodescope.formatting import format_percent
from decodescope.session.records import GrammarCheck
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.grammar import Grammar
from decodescope.stacks.cures import has_setting
from decodescope.stacks.facts import StackName, engine_of

SHOW_THE_FORMAT = "Show the format in the prompt, so that the model breaks it less often."
_MOST_OF_THE_TIME = 0.5
_NAMED_RULES = 4
_OPTIMISE = "Optimise the grammar, which then accepts the same texts."
# By engine and format, where a change of engine can change the outputs too.
_OTHER_LANGUAGE = {
    ("llguidance", "gbnf"): "llguidance can reject text that a GBNF allows, so check its outputs.",
    ("xgrammar", "json"): "xgrammar ignores some schema keywords, so check its outputs.",
}


def with_misses(session: Session, finding: Finding) -> Finding:
    """Unchanged, unless the time went on the full masks of a strategy that tries to avoid them."""
    times, is_miss = session.tokens["mask_ms"], session.tokens["check"] == GrammarCheck.MISS
    missed, whole = float(times[is_miss].sum()), float(times.sum())
    if not missed > _MOST_OF_THE_TIME * whole:
        return finding
    return finding._replace(
        evidence=f"{finding.evidence} The model's choice broke the grammar at {is_miss.sum():,} of "
        f"{len(times):,} tokens, whose full masks took {format_percent(missed / whole)} of the "
        "mask time.",
        advice=SHOW_THE_FORMAT,
    )


def with_grammar_cures(session: Session, finding: Finding) -> Finding:
    grammar = session.info.spec.grammar
    assert grammar
    evidence, advice = finding.evidence, [finding.advice]
    if rewrite := next(iter(proved_rewrites(session)), None):
        rules = [f"`{name}` (line {line})" for name, line in rewrite.lines.items()]
        which = " and ".join(rules) if 0 < len(rules) <= _NAMED_RULES else "several rules"
        evidence += (
            f" Rewriting {which} saved {format_percent(rewrite.saved_share)} of the grammar "
            f"engine's time on this run's tokens, under {grammar.strategy}."
        )
        advice.insert(0, _OPTIMISE)
    settings, variants = _settings_to_try(grammar, session.info.stack)
    return finding._replace(
        evidence=evidence,
        advice=" ".join(filter(None, [*advice, settings])),
        variants=variants or None,
        can_optimise=bool(rewrite),
    )


def _settings_to_try(grammar: Grammar, stack: StackName | None) -> tuple[str, dict[str, Changes]]:
    other = "xgrammar" if grammar.chosen_engine == "llguidance" else "llguidance"
    variants: dict[str, Changes] = {other: {"grammar.engine": other}}
    # A stack falls back on llguidance only where its xgrammar refuses the grammar.
    if stack and other == "xgrammar" and engine_of(stack, grammar.format, grammar.text) != other:
        variants = {}
    if grammar.strategy == "mask-first":
        variants["sample-first"] = {"grammar.strategy": "sample-first"}
    variants = {name: own for name, own in variants.items() if has_setting(stack, own)}
    if variants:
        warning = _OTHER_LANGUAGE.get((other, grammar.format), "") if other in variants else ""
        return f"Try {' or '.join(variants)}. {warning}".strip(), variants
    if stack == "ollama" and grammar.strategy == "mask-first":
        advice = (
            "Ollama computes a full mask at every token, whatever its settings. llama-server runs "
            "the same GGUF, and computes one only where the model breaks the grammar."
        )
        return advice, {"llama-server": {"like": "llama.cpp"}}
    return "", {}
