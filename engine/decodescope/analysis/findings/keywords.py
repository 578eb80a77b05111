"""Explains an invalid output by the keyword of its schema that the engine did not enforce."""

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.texts import Output, with_patch
from decodescope.grammar.patches.keywords import KEYWORDS, Keyword, drop, restate
from decodescope.grammar.patches.outline import outline
from decodescope.grammar.patches.parts import Schema
from decodescope.grammar.schema import json_pointer
from decodescope.grammar.validity import validate_output
from decodescope.session.session import Session

# Every engine follows these, so an output that breaks one shows some other fault.
_BOUNDS = set(KEYWORDS) - {"oneOf", "anyOf", "enum"}
# A test holds this to the engine, which refuses the other keywords.
ENFORCED_BY_LLGUIDANCE = (
    *("pattern", "minLength", "maxLength", "minItems", "maxItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def with_ignored_keyword(session: Session, finding: Finding, output: Output) -> Finding:
    """Unchanged, unless the output is JSON and one keyword is to blame."""
    if not output.grammar or output.grammar.format != "json":
        return finding
    verdict = validate_output(output.grammar.text, output.text[output.start :])
    if verdict.keyword not in _BOUNDS or not (root := outline(output.text, output.start)):
        return finding
    schema = Schema(output.grammar.text)
    broken = [
        (value, Keyword(verdict.keyword, part))
        for value, parts in schema.match(root)
        for part in parts
        if verdict.keyword in part and json_pointer(value.steps) == verdict.path
    ]
    if len(broken) != 1:
        return finding
    server, (value, keyword) = session.info.server, broken[0]
    engine = server.title if server else output.grammar.chosen_engine
    where = f"`{keyword.name}` at `{schema.pointer(keyword.part)}`"
    advice = []
    if engine != "llguidance" and not server and keyword.name in ENFORCED_BY_LLGUIDANCE:
        advice.append("llguidance enforces that keyword.")
        variants = {"llguidance": {"grammar.engine": "llguidance"}}
        finding = finding._replace(variants=variants, changes_text=True)
    if replacement := restate(keyword):
        name = f"{keyword.name} restated"
        advice.append(
            f"Replace {where} by {replacement}. The schema accepts the same JSON as before, and "
            "the engine can now enforce it."
        )
    else:
        name = f"no {keyword.name}"
        drop(keyword)
        advice.append(
            f"{'Or take' if advice else 'Take'} out {where}, and check it in your own code. That "
            "does not change the output: it only makes the schema match what the engine enforces."
        )
    finding = finding._replace(
        evidence=f"{finding.evidence} {engine} ignored `{keyword.name}` at `{value.json_path}`.",
        advice=" ".join(advice),
        only_relaxes=not replacement,
    )
    return with_patch(session, finding, name, schema.patched_text())
