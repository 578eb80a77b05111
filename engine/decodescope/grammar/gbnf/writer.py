"""Rewrites GBNF in the plain subset that the engines read alike, keeping its shape and cost."""

from collections.abc import Callable

from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.rules import (
    ROOT,
    Alternatives,
    Characters,
    Item,
    Reference,
    Repeat,
    Terminal,
    Token,
    prune,
)

_SIGNS = {(0, None): "*", (1, None): "+", (0, 1): "?"}


def normalise(text: str, escape: str, write_token: Callable[[Token], str]) -> str:
    """In the engine's dialect, `escape` formats a code point below 256, `write_token` a token."""
    rules = prune(parse_gbnf(text))
    # Engines reserve some names, and fold case and dashes in others. llguidance's start rule
    # cannot be referred to, so the root is an ordinary rule under a new one.
    names = {name: f"r{index}" for index, name in enumerate(rules)}

    def write_character(code_point: int) -> str:
        character = chr(code_point)
        if 0xD800 <= code_point <= 0xDFFF:
            # No text holds a surrogate, but a range may end on one.
            return chr(0xD7FF if code_point < 0xDC00 else 0xE000)
        return character if character.isalnum() or code_point > 255 else escape.format(code_point)

    def write(item: Item) -> str:
        match item:
            case Terminal(value):
                return '"' + "".join(write_character(ord(character)) for character in value) + '"'
            case Characters(ranges, negated):
                spans = (
                    write_character(a) if a == b else f"{write_character(a)}-{write_character(b)}"
                    for a, b in ranges
                )
                return f"[{'^' if negated else ''}{''.join(spans)}]"
            case Token():
                return write_token(item)
            case Reference(name):
                return names[name]
            case Repeat(inner, least, most):
                sign = repetition_sign(least, most)
                # llguidance drops the brackets around a lone item, and then cannot read `x?*`.
                return f'({write(inner)} ""){sign}' if _is_repeat(inner) else write(inner) + sign
            case Alternatives(alternatives):
                sequences = (" ".join(map(write, items)) or '""' for items in alternatives)
                return f"({' | '.join(sequences)})"

    lines = [f"{names[name]} ::= {write(rule)}" for name, rule in rules.items()]
    return "\n".join([f"{ROOT} ::= {names[ROOT]}", *lines, ""])


def repetition_sign(least: int, most: int | None) -> str:
    counts = str(least) if least == most else f"{least},{'' if most is None else most}"
    return _SIGNS.get((least, most), f"{{{counts}}}")


def _is_repeat(item: Item) -> bool:
    match item:
        case Alternatives([[only]]):
            return _is_repeat(only)
    return isinstance(item, Repeat)
