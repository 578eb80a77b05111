"""What in a grammar let an output loop, and the cure."""

from contextlib import suppress
from typing import NamedTuple

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.texts import Output, with_bound, with_patch
from decodescope.grammar.gbnf.active_rules import rule_reader
from decodescope.grammar.languages import language_of
from decodescope.grammar.patches.outline import Value, outline
from decodescope.grammar.patches.parts import Part, Schema, tightest, types_of
from decodescope.grammar.patches.repeats import bound_loop
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.settings import SETTINGS

_USUAL_WHITESPACE = SETTINGS["grammar.max_blanks"].default
_FIRST_BOUNDS = {"whitespace_loop": _USUAL_WHITESPACE, "digit_loop": 16, "repetition_loop": 5}
_PENALTY = 1.2
# The bound on each kind of JSON value, and the lowest that a patch gives it.
_SIZES = {"string": ("maxLength", 40), "array": ("maxItems", 3), "object": ("maxProperties", 3)}
# An integer up to this survives a parser that holds numbers as doubles.
_LARGEST = 10**15 - 1
_NO_WHITESPACE = {
    "vllm": (
        "Start it with `--structured-outputs-config.backend xgrammar "
        "--structured-outputs-config.disable_any_whitespace true`"
    ),
    "sglang": "Start it with `--constrained-json-disable-any-whitespace`",
}


class Loop(NamedTuple):
    kind: str
    output: Output
    # The bytes at which it starts, and at which it first comes round again.
    start: int
    again: int
    # What would come next.
    sequel: bytes
    evidence: str


def explain_loop(session: Session, loop: Loop, deadline: float, with_cure: bool) -> Finding | None:
    """None if the grammar would have ended it within as much text again, so that it is no loop."""
    finding, grammar = Finding(loop.kind, loop.evidence), loop.output.grammar
    is_free = not grammar or grammar.format == "structural_tag" or loop.start < loop.output.start
    if loop.kind == "repetition_loop" or is_free:
        finding = _with_penalty(session, finding, loop.output.request)
    if not grammar or is_free or loop.output.is_too_long_to_parse:
        return finding
    # The loop itself is certain, even where its cause cannot be worked out.
    with suppress(TimeoutError, ValueError, RecursionError):
        if grammar.format == "json":
            return _in_json(session, finding, loop, Schema(grammar.text), grammar)
        return _in_rules(session, finding, loop, grammar, deadline, with_cure)
    return finding


def _with_penalty(session: Session, finding: Finding, request: int) -> Finding:
    if session.spec_of(request).sampling.repetition_penalty >= _PENALTY:
        return finding._replace(advice="Say in the prompt where the answer should end.")
    variants: dict[str, Changes] = {
        f"a repetition penalty of {_PENALTY}": {"sampling.repetition_penalty": _PENALTY}
    }
    advice = f"Try {next(iter(variants))}."
    return finding._replace(advice=advice, variants=variants, changes_text=True)


def _extended(finding: Finding, cause: str, cure: str) -> Finding:
    advice = f"{cure} {finding.advice}".strip()
    return finding._replace(evidence=f"{finding.evidence} {cause}", advice=advice)


def _in_rules(
    session: Session,
    finding: Finding,
    loop: Loop,
    grammar: Grammar,
    deadline: float,
    with_cure: bool,
) -> Finding | None:
    output, language = loop.output, language_of(grammar.format, grammar.text)
    data = output.text[output.start :]
    before, text, longer = (
        part.decode(errors="ignore")
        for part in (
            output.text[output.start : loop.again],
            data,
            data + loop.sequel * (len(data) // len(loop.sequel) + 1),
        )
    )
    if not language or not language.allows(text, deadline):
        return finding
    if loop.kind != "whitespace_loop" and not language.allows(longer, deadline):
        return None
    if not with_cure:
        return finding
    bound = _FIRST_BOUNDS[loop.kind]
    if patch := bound_loop(grammar.format, grammar.text, before, text, bound, deadline):
        who = f"The rule `{patch.rule}`" if patch.rule else "The regex"
        cure = f"Change {patch.change}. The grammar then accepts fewer texts."
        finding = _extended(finding, f"{who} puts no limit on that.", cure)
        return with_patch(session, finding, "a bounded repetition", patch.patched)
    rules = _rules_that_take(grammar, text, longer[len(text)], deadline)
    who = f"The rule `{'` or `'.join(rules)}`" if rules else "The grammar"
    cure = "Give the repetition there a low bound, such as `{0,20}`."
    return _extended(finding, f"{who} allows that.", cure)


def _rules_that_take(grammar: Grammar, text: str, character: str, deadline: float) -> list[str]:
    if not (reader := rule_reader(grammar.format, grammar.text)):
        return []
    if not (state := reader.recogniser.after(reader.recogniser.start, text, deadline)):
        return []
    asking = (rules for wanted, rules in state.expected.items() if wanted.holds(ord(character)))
    return sorted(reader.lines.keys() & set().union(*asking))


def _in_json(
    session: Session, finding: Finding, loop: Loop, schema: Schema, grammar: Grammar
) -> Finding | None:
    output = loop.output
    if not (root := outline(output.text, output.start)):
        is_blank = loop.kind == "whitespace_loop"
        return (
            _between_tokens(session, finding, grammar, "before the JSON") if is_blank else finding
        )
    # The values that hold all of the loop but its first round, from the outermost in.
    around = [pair for pair in schema.match(root) if not pair[0].is_finished]
    around = [pair for pair in around if pair[0].start < loop.again]
    if loop.kind == "whitespace_loop" and not (around and _is_in_quotes(around[-1][0], loop)):
        where = (
            f"between the JSON's tokens at `{around[-1][0].json_path}`"
            if around
            else "after the JSON"
        )
        return _between_tokens(session, finding, grammar, where)
    if not around:
        return finding
    value, parts = around[-1]
    if value.kind == "object" and _is_in_quotes(value, loop):
        cause = f"The object at `{value.json_path}` allows keys of any length."
        return _extended(finding, cause, "List its keys in the schema, and allow no others.")
    if value.kind == "number":
        return _in_number(session, finding, schema, value, parts)
    return _in_sized_value(session, finding, loop, schema, value, parts)


def _is_in_quotes(value: Value, loop: Loop) -> bool:
    last = value.keys[-1] if value.keys else value
    return last.kind == "string" and not last.is_finished and last.start < loop.again


def _between_tokens(
    session: Session, finding: Finding, grammar: Grammar, where: str
) -> Finding | None:
    if server := session.info.server:
        cure = _NO_WHITESPACE.get(server.kind)
        return _extended(
            finding,
            f"The server allows that {where}, and no schema can forbid it.",
            f"{cure}, or ask for JSON in the prompt." if cure else "Ask for JSON in the prompt.",
        )
    if grammar.max_blanks <= _USUAL_WHITESPACE:
        return None
    finding = _extended(
        finding,
        f"The whitespace setting allows {grammar.max_blanks:,} characters {where}.",
        f"Lower it to {_USUAL_WHITESPACE}.",
    )
    variants: dict[str, Changes] = {
        f"at most {_USUAL_WHITESPACE} whitespace characters": {
            "grammar.max_blanks": _USUAL_WHITESPACE
        }
    }
    return finding._replace(variants=variants, changes_text=True)


def _in_number(
    session: Session, finding: Finding, schema: Schema, value: Value, parts: list[Part]
) -> Finding:
    cause = f"The number at `{value.json_path}` may have any number of digits."
    typed = [part for part in parts if {"number", "integer"} & set(map(str, types_of(part)))]
    if not typed or "e" in value.text.lower():
        cure = "Make it an integer with a `minimum` and a `maximum`, or a string with a `pattern`."
        return _extended(finding, cause, cure)
    part = typed[-1]
    bounds = {"multipleOf": 0.001} if "." in value.text else {}
    for keyword, bound in (("minimum", -_LARGEST), ("maximum", _LARGEST)):
        if not any(keyword in part or f"exclusive{keyword.title()}" in part for part in parts):
            bounds[keyword] = bound
    if not (bounds := {name: bound for name, bound in bounds.items() if name not in part}):
        cure = "The engine does not enforce its bounds. Make it a string with a `pattern`."
        return _extended(finding, cause, cure)
    return _bounded(session, finding, cause, schema, part, bounds)


def _in_sized_value(
    session: Session, finding: Finding, loop: Loop, schema: Schema, value: Value, parts: list[Part]
) -> Finding | None:
    if value.kind not in _SIZES:
        return finding
    keyword, lowest = _SIZES[value.kind]
    size = len(value.text or value.children)
    if (part := tightest(parts, keyword)) and size <= part[keyword] <= 2 * size:
        return None
    limit = f"a `{keyword}` of {part[keyword]:,}" if part else f"no `{keyword}`"
    cause = f"The {value.kind} at `{value.json_path}` has {limit}."
    if value.kind == "string":
        useful = len(loop.output.text[value.start + 1 : loop.again].decode(errors="ignore"))
    else:
        useful = sum(child.start < loop.again for child in value.children)
    least = (part.get(keyword.replace("max", "min"), 0) for part in parts)
    bound = max(lowest, useful, *(count for count in least if type(count) is int))
    typed = [part for part in parts if value.kind in types_of(part)]
    # Few engines follow maxProperties, and a value that nests for ever has one child at each level.
    if not typed or value.kind == "object" or bound >= size or (part and part[keyword] < size):
        return _extended(finding, cause, "")
    return _bounded(session, finding, cause, schema, part or typed[-1], {keyword: bound})


def _bounded(
    session: Session, finding: Finding, cause: str, schema: Schema, part: Part, bounds: Part
) -> Finding:
    part.update(bounds)
    added = ", ".join(f'"{keyword}": {bound}' for keyword, bound in bounds.items())
    cure = f"Set `{added}` at `{schema.pointer(part)}`. The schema then accepts fewer values."
    name = " and ".join(bounds)
    return with_bound(session, _extended(finding, cause, cure), name, schema.patched_text())
