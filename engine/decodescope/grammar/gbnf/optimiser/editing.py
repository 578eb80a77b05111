"""Puts rewritten rules into the user's own text. All else in it stays as it was written."""

import re

from decodescope.grammar.gbnf.optimiser.shapes import items_within
from decodescope.grammar.gbnf.parser import definitions, parse_gbnf
from decodescope.grammar.gbnf.rules import (
    LAST_CODE_POINT,
    Alternatives,
    Characters,
    Item,
    Reference,
    Repeat,
    Rules,
    Terminal,
    Token,
)
from decodescope.grammar.gbnf.writer import repetition_sign

_WIDTH = 100
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\"}
_IN_A_STRING = _ESCAPES | {'"': r"\""}
# llama.cpp has no escape for a dash or a caret.
_IN_A_CLASS = _ESCAPES | {"]": r"\]", "[": r"\[", "-": r"\u002D", "^": r"\u005E"}
_MISREAD = {
    # It takes every hex digit after \x, and not only two.
    "xgrammar": re.compile(r"\\x[0-9a-fA-F]{3}"),
    # It has no such escapes, and ends a rule at a line break outside brackets.
    "llama.cpp": re.compile(r"(?<!\\)\\[-^/]|\n\s*\|"),
}


def patched(text: str, patches: dict[str, Rules]) -> str:
    """Comments from inside a rewritten rule go above it."""
    line_end, parts, done = "\r\n" if "\r\n" in text else "\n", [], 0
    for name, definition in definitions(text).items():
        if name in patches:
            rules = (_rule(added, body) for added, body in patches[name].items())
            lines = "\n".join([*definition.comments, *rules]).replace("\n", line_end)
            parts += [text[done : definition.start], lines]
            done = definition.end
    return "".join([*parts, text[done:]])


def misread_rules(text: str, engine: str) -> dict[str, Rules]:
    """As patches that change only their spelling, those which the engine itself would not read."""
    if engine not in _MISREAD:
        return {}
    rules, patches_by_rule = parse_gbnf(text), {}
    for name, definition in definitions(text).items():
        is_misread = bool(_MISREAD[engine].search(text, definition.start, definition.end))
        if is_misread or (engine == "xgrammar" and any(map(_is_odd, items_within(rules[name])))):
            patches_by_rule[name] = {name: rules[name]}
    return patches_by_rule


def _is_odd(item: Item) -> bool:
    """xgrammar reads no empty first alternative, and no dot."""
    is_empty_first = isinstance(item, Alternatives) and not item.alternatives[0]
    return is_empty_first or item == Characters(((0, LAST_CODE_POINT),))


def _rule(name: str, body: Alternatives) -> str:
    alternatives = list(map(_sequence, body.alternatives))
    line = f"{name} ::= {' | '.join(alternatives)}"
    if len(line) <= _WIDTH or len(alternatives) == 1:
        return line
    # Only inside brackets does every engine let a rule go on in the next line.
    return f"{name} ::= (\n  " + " |\n  ".join(alternatives) + "\n)"


def _sequence(items: list[Item]) -> str:
    return " ".join(map(_item, items)) or '""'


def _item(item: Item) -> str:
    match item:
        case Terminal(text):
            return (
                '"' + "".join(_character(ord(character), _IN_A_STRING) for character in text) + '"'
            )
        case Characters(ranges, negated):
            spans = (
                "-".join(_character(end, _IN_A_CLASS) for end in sorted({*span})) for span in ranges
            )
            return f"[{'^' if negated else ''}{''.join(spans)}]"
        case Reference(name):
            return name
        case Repeat(inner, least, most):
            repeated = f"({_item(inner)})" if isinstance(inner, Repeat) else _item(inner)
            return repeated + repetition_sign(least, most)
        case Alternatives(alternatives):
            return f"({' | '.join(map(_sequence, alternatives))})"
        case Token(spelling):
            return spelling


def _character(code_point: int, escapes: dict[str, str]) -> str:
    character = chr(code_point)
    if character in escapes or character.isprintable():
        return escapes.get(character, character)
    # xgrammar would read any hex digits after \x as part of it.
    return f"\\u{code_point:04X}" if code_point <= 0xFFFF else f"\\U{code_point:08X}"
