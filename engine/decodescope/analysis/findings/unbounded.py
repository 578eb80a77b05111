"""Finds the JSON outputs that used up their tokens on one value, without repeating."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.texts import (
    Output,
    about,
    read_output,
    requests_to_parse,
    with_bound,
)
from decodescope.analysis.requests.latency import finish_reasons
from decodescope.formatting import counted, format_percent
from decodescope.grammar.patches.outline import Value, outline
from decodescope.grammar.patches.parts import Part, Schema, properties_of, tightest, types_of
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes

# The keyword, what it counts, the size that is suspect, and the bound that a patch gives.
_SIZES = {
    "array": ("maxItems", "item", 10, 5),
    "string": ("maxLength", "character", 400, 200),
    "object": ("maxProperties", "key", 10, 5),
}
_MOST_OF_THE_OUTPUT = 0.5
_FOR_AN_OBJECT = (
    "Few engines enforce that keyword. List the object's keys, or make it an array of pairs with "
    "`maxItems`; in pydantic, a class or a bounded list in place of the `dict`. If you do want it "
    "this long, raise the token limit."
)


def unbounded_findings(session: Session, explained: Collection[int]) -> Iterator[Finding]:
    """`explained` are the requests that are already known to have had no end."""
    spec, reasons = session.info.spec, finish_reasons(session)
    if spec.min_tokens >= spec.max_tokens:
        return
    by_path: dict[str, tuple[Finding, list[int], list[int]]] = {}
    for request in requests_to_parse(session):
        if reasons[request] != "length" or request in explained:
            continue
        output = read_output(session, request)
        if not output.grammar or output.grammar.format != "json":
            continue
        with suppress(ValueError, RecursionError):
            if found := _unbounded_value(output, schema := Schema(output.grammar.text)):
                value, parts = found
                if value.json_path not in by_path:
                    finding = _explain(session, output, schema, value, parts)
                    by_path[value.json_path] = finding, [], []
                _, requests, tokens = by_path[value.json_path]
                requests.append(request)
                tokens += output.tokens(value.start, value.start + 1)
    for finding, requests, tokens in by_path.values():
        yield about(session, finding, requests, tokens)


def _unbounded_value(output: Output, schema: Schema) -> tuple[Value, list[Part]] | None:
    """The innermost that the output was cut off in. The root is meant to take all the tokens."""
    if not (root := outline(output.text, output.start)):
        return None
    for value, parts in reversed(list(schema.match(root))):
        if value is root or value.is_finished or value.kind not in _SIZES:
            continue
        keyword, _, suspect, _ = _SIZES[value.kind]
        if (
            _size(value) >= max(suspect, 2 * _least(parts, keyword))
            and _share(output, value) >= _MOST_OF_THE_OUTPUT
            and not tightest(parts, keyword)
            and not any(map(properties_of, parts))
            and any(value.kind in types_of(part) for part in parts)
        ):
            return value, parts
    return None


def _explain(
    session: Session, output: Output, schema: Schema, value: Value, parts: list[Part]
) -> Finding:
    """So long a value may be what the user wants, so more tokens are offered too."""
    keyword, unit, _, bound = _SIZES[value.kind]
    part = [part for part in parts if value.kind in types_of(part)][-1]
    part[keyword] = bound = max(bound, _least(parts, keyword))
    more = 2 * session.spec_of(output.request).max_tokens
    variants: dict[str, Changes] = {f"{more:,} tokens": {"max_tokens": more}}
    finding = Finding(
        "unbounded_value",
        f"The output hit the token limit inside the {value.kind} at `{value.json_path}`, which has "
        f"no `{keyword}`. Its {counted(_size(value), unit)} took "
        f"{format_percent(_share(output, value))} of the tokens.",
        f'Set a bound such as `"{keyword}": {bound}` at `{schema.pointer(part)}`; in pydantic, '
        f"`Field(max_length={bound})`. The schema then accepts fewer values. If you do want it "
        "this long, raise the token limit.",
        variants=variants,
        changes_text=True,
    )
    if value.kind == "object":
        return finding._replace(advice=_FOR_AN_OBJECT)
    return with_bound(session, finding, keyword, schema.patched_text())


def _size(value: Value) -> int:
    return len(value.text or value.children)


def _share(output: Output, value: Value) -> float:
    return len(output.positions(value.start, value.end)) / len(output.rows)


def _least(parts: list[Part], keyword: str) -> int:
    counts = (part.get(keyword.replace("max", "min")) for part in parts)
    return max((count for count in counts if type(count) is int), default=0)
