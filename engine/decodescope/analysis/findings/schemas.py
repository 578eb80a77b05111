"""Findings about a JSON Schema that harmed the outputs, each with the schema that mends it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.texts import (
    Output,
    about,
    read_output,
    requests_to_parse,
    with_bound,
    with_patch,
)
from decodescope.analysis.tokens.candidates import candidates
from decodescope.formatting import counted, excerpt, format_percent, visible
from decodescope.grammar.patches.objects import close_objects, is_open, move_key
from decodescope.grammar.patches.outline import Value, outline, unescaped
from decodescope.grammar.patches.parts import Part, Schema, properties_of, required_of, tightest
from decodescope.session.session import Session

_SENTENCE_END = re.compile(r"[.!?。！？…][)'\"”]*\s*\Z")  # noqa: RUF001
# A string that is shorter, and has no space, is taken for a code.
_LONGEST_CODE = 16
# A limit bends so many of a string's last tokens, its closing quote included.
_LAST_TOKENS, _LONGEST_TOKEN = 4, 20
_ROOM = 3
_WANTS_A_KEY = 0.5
_NAMED = 3


class _Match(NamedTuple):
    """A value of an output, and the parts of the schema that apply to it."""

    output: Output
    value: Value
    parts: list[Part]


class _KeyConflict(NamedTuple):
    match: _Match
    part: Part
    wanted: str
    got: str
    probability: float
    token: int


def schema_findings(session: Session) -> Iterator[Finding]:
    """Where the prompts have several schemas, a finding tells of the first that has the fault."""
    by_schema: dict[str, list[tuple[Output, Value]]] = {}
    for request in requests_to_parse(session) if session.info.spec.grammar else ():
        output = read_output(session, request)
        is_json = output.grammar and output.grammar.format == "json"
        if output.grammar and is_json and (root := outline(output.text, output.start)):
            by_schema.setdefault(output.grammar.text, []).append((output, root))
    for check in (_open_objects, _cut_strings, _key_order):
        raised: list[Finding] = []
        for text, own in by_schema.items():
            # A server may take a schema that cannot be read here.
            with suppress(ValueError, RecursionError):
                # Each check patches a copy of its own.
                schema = Schema(text)
                matches = [
                    _Match(output, *pair) for output, root in own for pair in schema.match(root)
                ]
                raised += check(session, schema, matches)
        if raised:
            requests = [request for finding in raised for request in finding.requests]
            tokens = [token for finding in raised for token in finding.tokens]
            yield about(session, raised[0], requests, tokens)


def _open_objects(session: Session, schema: Schema, matches: list[_Match]) -> Iterator[Finding]:
    filled = [(match, keys) for match in matches if (keys := _undeclared(match))]
    if not filled:
        return
    first, first_keys = filled[0]
    own = [(match, keys) for match, keys in filled if match.output is first.output]
    paths = list(dict.fromkeys(match.value.json_path for match, _ in own))
    count = sum(len(keys) for _, keys in own)
    finding = Finding(
        "open_object",
        f"The schema allows extra keys in the object at {_quoted(paths)}, and the model wrote "
        f"{counted(count, 'undeclared key')}, starting with {_quoted([first_keys[0].text])}."
        + (" The output was cut off before it ended." if first.output.is_cut_off else ""),
        "Several parts of the schema describe that object. Merge them into one, and add "
        '`"additionalProperties": false` to that, which forbids every other key.',
        [match.output.request for match, _ in filled],
        [match.output.tokens(key.start, key.end)[0] for match, keys in filled for key in keys],
    )
    closed = close_objects(schema, [part for match, _ in filled for part in match.parts])
    if not set(map(id, closed)) & set(map(id, first.parts)):
        yield finding
        return
    advice = (
        f'Add `"additionalProperties": false` at {_quoted(list(map(schema.pointer, closed)))}; in '
        'pydantic, `extra="forbid"` does that. Only the declared keys are then allowed.'
    )
    yield with_patch(
        session, finding._replace(advice=advice), "closed objects", schema.patched_text()
    )


def _undeclared(match: _Match) -> list[Value]:
    _, value, parts = match
    if not value.keys or not is_open(parts):
        return []
    # A schema that asks for other keys is at fault only if they used up the tokens.
    if any("additionalProperties" in part for part in parts) and value.is_finished:
        return []
    declared = {str(key) for part in parts for key in (*properties_of(part), *required_of(part))}
    return [
        key
        for key in value.keys
        if key.text not in declared
        and (key.is_finished or not any(name.startswith(key.text) for name in declared))
    ]


def _cut_strings(session: Session, schema: Schema, matches: list[_Match]) -> Iterator[Finding]:
    strings = [
        match for match in matches if match.value.kind == "string" and match.value.is_finished
    ]
    cut = [
        (match, part)
        for match in strings
        if (part := tightest(match.parts, "maxLength"))
        and _is_cut(session, match, part["maxLength"])
    ]
    if not cut:
        return
    first, first_part = cut[0]
    place = first.output.request, first.value.json_path
    at_place = [
        match for match in strings if (match.output.request, match.value.json_path) == place
    ]
    count = sum((match.output.request, match.value.json_path) == place for match, _ in cut)
    which = f"{count:,} of the {len(at_place):,} strings" if len(at_place) > 1 else "the string"
    evidence = (
        f"`maxLength` cut off {which} at `{first.value.json_path}` in mid-sentence, at "
        f"{first_part['maxLength']:,} characters: `…{visible(first.value.text[-30:])}`."
    )
    parts = list({id(part): part for _, part in cut}.values())
    for part in parts:
        part["maxLength"] *= _ROOM
    changes = [f"to {part['maxLength']} at `{schema.pointer(part)}`" for part in parts]
    finding = Finding(
        "cut_string",
        evidence,
        f"The model cannot see the limit. Raise it {_few(changes)} to allow longer strings, or "
        "ask for short ones in the prompt.",
        [match.output.request for match, _ in cut],
        [match.output.tokens(match.value.end - 1, match.value.end)[0] for match, _ in cut],
    )
    yield with_bound(session, finding, "longer strings", schema.patched_text())


def _is_cut(session: Session, match: _Match, limit: int) -> bool:
    """By what the model wanted at its last tokens; or, where that is not known, by how it ends."""
    output, value, parts = match
    has_shape = any(part.keys() & {"pattern", "format", "enum", "const"} for part in parts)
    is_code = limit <= _LONGEST_CODE and " " not in value.text
    if has_shape or is_code or len(value.text) > limit:
        return False
    positions = output.positions(value.start + 1, value.end)[-_LAST_TOKENS:]
    probes = session.probes[output.rows[positions]] if len(session.probes) else session.probes
    if not len(probes) or math.isnan(probes["allowed_logprob"][-1]):
        is_prose = " " in value.text or not value.text.isascii()
        return is_prose and len(value.text) == limit and not _SENTENCE_END.search(value.text)
    # A sampled string may have come to its end by chance, whatever the likeliest token was.
    is_sampled = session.spec_at(int(output.rows[0])).sampling.temperature > 0
    if is_sampled and _SENTENCE_END.search(value.text):
        return False
    for position in positions if limit - len(value.text) < _LONGEST_TOKEN else ():
        before = unescaped(output.text[value.start + 1 : output.start_of(position)])
        if _wanted_more(session, int(output.rows[position]), limit - len(before)):
            return not _SENTENCE_END.search(before)
    return False


def _wanted_more(session: Session, token: int, room: int) -> bool:
    """Whether its first choice had no room, or those with none were likelier than what it got."""

    def is_too_long(token_id: int) -> bool:
        within_string = re.split(rb'["\x00-\x1f]', session.piece(token_id))[0]
        is_text = token_id not in session.info.model.eos_ids
        return is_text and len(within_string.decode(errors="replace")) > room

    if (wanted := int(session.probes["wanted_id"][token])) >= 0:
        return is_too_long(wanted)
    masked = (rival for rival in candidates(session, token) if rival.grammar_probability is None)
    too_long = sum(rival.probability for rival in masked if is_too_long(rival.token_id))
    return too_long > math.exp(session.probes["logprob"][token])


def _key_order(session: Session, schema: Schema, matches: list[_Match]) -> Iterator[Finding]:
    conflicts = [
        conflict
        for match in matches
        if len(session.probes) and (conflict := _first_conflict(session, match))
    ]
    if not conflicts:
        return
    # One move for each object of the schema: the one that the most outputs ask for.
    votes = Counter((id(conflict.part), conflict.wanted, conflict.got) for conflict in conflicts)
    chosen: dict[int, _KeyConflict] = {}
    for conflict in sorted(
        conflicts, key=lambda move: -votes[id(move.part), move.wanted, move.got]
    ):
        chosen.setdefault(id(conflict.part), conflict)
    for conflict in chosen.values():
        move_key(conflict.part, conflict.wanted, conflict.got)
    moves = [
        f"{_quoted([move.wanted])} before {_quoted([move.got])} at `{schema.pointer(move.part)}`"
        for move in chosen.values()
    ]
    first = next(iter(chosen.values()))
    finding = Finding(
        "key_order",
        f"In the object at `{first.match.value.json_path}`, the model wanted to write the key "
        f"{_quoted([first.wanted])} ({format_percent(first.probability)}), but the order of the "
        f"schema's properties made it write {_quoted([first.got])}.",
        f"Put {_few(moves)}. The same JSON stays valid, but the keys are then generated in the "
        "new order.",
        [conflict.match.output.request for conflict in (first, *conflicts)],
        list(dict.fromkeys(conflict.token for conflict in (first, *conflicts))),
    )
    yield with_patch(session, finding, "reordered keys", schema.patched_text())


def _first_conflict(session: Session, match: _Match) -> _KeyConflict | None:
    """After one, what the model wants is no longer a guide to its own order."""
    output, value, parts = match
    part = next((part for part in parts if properties_of(part)), {})
    order, required = list(properties_of(part)), set(map(str, required_of(part)))
    for key in value.keys:
        if not key.is_finished or key.text not in properties_of(part):
            continue
        for position in output.positions(key.start, key.end):
            probe = session.probes[output.rows[position]]
            if probe["wanted_id"] < 0 or probe["best_logprob"] < math.log(_WANTS_A_KEY):
                continue
            later = order[order.index(key.text) + 1 :]
            if session.info.grammar_engine == "llama.cpp" and key.text in required:
                # It puts the required keys first, whatever the order.
                later = [name for name in later if name in required]
            start = output.start_of(position)
            spelling = output.text[key.start : start] + session.piece(int(probe["wanted_id"]))
            begun, quote, _ = spelling.partition(b'"')[2].decode(errors="replace").partition('"')
            fitting = [name for name in (key.text, *later) if f'{name}"'.startswith(begun + quote)]
            if len(fitting) == 1 and fitting != [key.text]:
                probability, token = math.exp(probe["best_logprob"]), int(output.rows[position])
                return _KeyConflict(match, part, fitting[0], key.text, probability, token)
    return None


def _quoted(names: list[str]) -> str:
    return _few([f"`{visible(excerpt(name, 80))}`" for name in names])


def _few(phrases: list[str]) -> str:
    if len(phrases) > _NAMED + 1:
        phrases = [*phrases[:_NAMED], f"{len(phrases) - _NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
