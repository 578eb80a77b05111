"""Reads a Lark grammar as rules, to tell which of them a text is in. Engines read the original.

A lexer takes the longest match, and these rules take any, so they may allow more than it does.
"""

import re
from ast import literal_eval
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from decodescope.errors import GrammarError
from decodescope.grammar.gbnf.rules import (
    ROOT,
    Alternatives,
    Characters,
    Item,
    Reference,
    Repeat,
    Rules,
    Terminal,
)

_TOKEN = re.compile(
    r"""(?P<blank>\s+|(?://|\#)[^\n]*|->\s*\w+|%llguidance\s*\{[^{}]*\})
      | (?P<rule>[?!]?(?P<defined>[\w-]+)(?:\.-?\d+)?(?:\[[^\]\n]*\])?[ \t]*:)
      | (?P<imports>%import\s+common\s*(?:\.(?P<one>\w+)|\((?P<several>[\w\s,]*)\)))
      | (?P<ignore>%ignore)
      | (?P<name>[\w-]+)
      | (?P<span>(?P<low>"(?:\\.|[^"\\])+")\s*\.\.\s*(?P<high>"(?:\\.|[^"\\])+"))
      | (?P<text>(?P<string>"(?:\\.|[^"\\])*+")(?P<any_case>i)?)
      | (?P<regex>/(?P<pattern>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*))
      | (?P<repeat>[*+?]|~\s*\d+(?:\s*\.\.\s*\d+)?|\{[\d\s,]+\})
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_FLOAT = r"(?:\d+[eE][-+]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[-+]?[0-9]+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LETTER": "[a-zA-Z]",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z_0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "NEWLINE": r"(?:\r?\n)+",
}
_CATEGORIES = {
    "DIGIT": ((48, 57),),
    "SPACE": ((9, 13), (32, 32)),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122), (0xAA, 0x10FFFF)),
}
_IGNORED = "%ignore"
_SKIPPED = Repeat(Reference(_IGNORED), 0, None)
_CLOSING = {"(": ")", "[": "]"}


def parse_lark(text: str) -> tuple[Rules, dict[str, tuple[int, int]]]:
    """The rules, and where each of the user's is written."""
    try:
        return _Parser(text).rules()
    except (KeyError, IndexError, ValueError, TypeError, SyntaxError, re.error) as error:
        raise GrammarError("This Lark grammar's rules cannot be told apart.") from error


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = [token for token in _TOKEN.finditer(text) if token.lastgroup != "blank"]
        self._tokens.reverse()
        self._end = 0
        self._referred = {"start"}

    def rules(self) -> tuple[Rules, dict[str, tuple[int, int]]]:
        rules: Rules = {_IGNORED: Alternatives([])}
        spans: dict[str, tuple[int, int]] = {}
        while self._tokens:
            head = self._pop()
            if head.lastgroup == "imports":
                names = re.findall(r"\w+", head["one"] or head["several"])
                rules |= {name: Alternatives([[_regex(_COMMON[name])]]) for name in names}
            elif head.lastgroup == "ignore":
                names = [_IGNORED]
                rules[_IGNORED].alternatives.extend(self._choice(True).alternatives)
            elif head.lastgroup != "rule":
                raise ValueError
            else:
                names = [_own_name(head["defined"])]
                rules[names[0]] = self._choice(names[0].isupper())
            spans |= dict.fromkeys(names, (head.start(), self._end))
        if not self._referred <= rules.keys():
            raise KeyError
        return rules | {ROOT: Alternatives([[Reference("start"), _SKIPPED]])}, spans

    def _pop(self) -> re.Match[str]:
        self._end = self._tokens[-1].end()
        return self._tokens.pop()

    def _choice(self, in_terminal: bool) -> Alternatives:
        alternatives: list[list[Item]] = [[]]
        while self._tokens and self._tokens[-1].lastgroup not in ("rule", "imports", "ignore"):
            if self._tokens[-1][0] in _CLOSING.values():
                break
            token, items = self._pop(), alternatives[-1]
            if token[0] == "|":
                alternatives.append([])
            elif token.lastgroup == "repeat":
                items.append(_repeat(items.pop(), token[0]))
            elif token[0] in _CLOSING:
                group = self._choice(in_terminal)
                items.append(Repeat(group, 0, 1) if self._pop()[0] == "]" else group)
            else:
                item = self._atom(token)
                # What is ignored may stand before any terminal, but not inside one.
                is_rule = token.lastgroup == "name" and not token[0].isupper()
                items.append(item if in_terminal or is_rule else Alternatives([[_SKIPPED, item]]))
        return Alternatives(alternatives)

    def _atom(self, token: re.Match[str]) -> Item:
        match token.lastgroup:
            case "name":
                self._referred.add(name := _own_name(token[0]))
                return Reference(name)
            case "span":
                low, high = (ord(literal_eval(token[end])) for end in ("low", "high"))
                return Characters(((low, high),))
            case "text":
                text = literal_eval(token["string"])
                return _regex(f"(?i){re.escape(text)}") if token["any_case"] else Terminal(text)
            case "regex":
                flags = f"(?{token['flags']})" if token["flags"] else ""
                return _regex(flags + token["pattern"])
        raise ValueError


def _own_name(name: str) -> str:
    """The root is `start` here, so a rule that is called root must not be taken for it."""
    return f"{name} " if name == ROOT else name


def _repeat(item: Item, sign: str) -> Repeat:
    sign = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}.get(sign, sign)
    counts = re.split(r",|\.\.", re.sub(r"[\s{}~]", "", sign))
    return Repeat(item, int(counts[0] or 0), int(counts[-1]) if counts[-1] else None)


def _regex(pattern: str) -> Item:
    parsed = _parser.parse(pattern)
    return _sequence(parsed, parsed.state.flags)


def _sequence(parts: Any, flags: int) -> Alternatives:
    return Alternatives([[_part(str(kind), value, flags) for kind, value in parts]])


def _part(kind: str, value: Any, flags: int) -> Item:
    match kind:
        case "LITERAL" | "NOT_LITERAL":
            return _cased([(value, value)], kind == "NOT_LITERAL", flags)
        case "ANY":
            return Characters(() if flags & re.DOTALL else ((10, 10),), negated=True)
        case "IN":
            return _class([(str(inner), argument) for inner, argument in value], flags)
        case "BRANCH":
            return Alternatives([[_sequence(parts, flags)] for parts in value[1]])
        case "SUBPATTERN":
            return _sequence(value[3], flags | value[1])
        case "MAX_REPEAT" | "MIN_REPEAT":
            most = None if value[1] is _parser.MAXREPEAT else value[1]
            return Repeat(_sequence(value[2], flags), value[0], most)
    raise ValueError


def _class(members: list[tuple[str, Any]], flags: int) -> Characters:
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if kind == "CATEGORY":
            spans = _CATEGORIES[str(value).rpartition("_")[2]]
            ends = [-1, *(end for span in spans for end in span), 0x110000]
            others = [
                (a + 1, b - 1) for a, b in zip(ends[::2], ends[1::2], strict=True) if b > a + 1
            ]
            ranges += others if "NOT" in str(value) else spans
        elif kind != "NEGATE":
            ranges.append(value if kind == "RANGE" else (value, value))
    return _cased(ranges, members[0][0] == "NEGATE", flags)


def _cased(ranges: list[tuple[int, int]], negated: bool, flags: int) -> Characters:
    if flags & re.IGNORECASE:
        letters = (chr(code) for low, high in ranges for code in range(low, min(high, 0x24F) + 1))
        others = (ord(letter.swapcase()[0]) for letter in letters if letter.isalpha())
        ranges = [*ranges, *((code, code) for code in others)]
    return Characters(tuple(ranges), negated)
