"""Reads llama.cpp's GBNF. Each engine has a dialect of its own, and none reads all of it."""

import re
from dataclasses import dataclass, field

from decodescope.errors import GrammarError
from decodescope.grammar.gbnf.rules import (
    LAST_CODE_POINT,
    ROOT,
    Alternatives,
    Characters,
    Item,
    Reference,
    Repeat,
    Rules,
    Terminal,
    Token,
)

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
      | (?P<rule>[\w-]+)\s*::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:\\.|[^"\\])*+)"
      | \[(?P<characters>(?:\\.|[^\]\\])*+)\]
      | (?P<token>!?<(?:\[[0-9]{1,9}\]|(?!\[)[^>\r\n]*)>)
      | (?P<repeat>[*+?]|\{\s*(?P<least>[0-9]{1,9})\s*(?P<comma>,\s*(?P<most>[0-9]{1,9})?\s*)?\})
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {sign: sign for sign in '\\"[]-^/'}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_HINTS = {
    '"': "a string is not closed",
    "[": "a character class is not closed",
    "{": "a repetition should look like {2}, {2,} or {2,5}",
    "<": "a token should look like <think> or <[42]>",
    "!": "only a token can be negated with !, as in !<think> or !<[42]>",
}


def parse_gbnf(text: str) -> Rules:
    return _Parser(text).rules()


def token_references(text: str) -> list[Token]:
    if "<" not in text:
        return []
    return [Token(token[0]) for token in _TOKEN.finditer(text) if token.lastgroup == "token"]


@dataclass
class Definition:
    """Where a rule is written: from its name to its last item."""

    start: int
    end: int
    # Those between its items.
    comments: list[str] = field(default_factory=list)


def definitions(text: str) -> dict[str, Definition]:
    """The text must parse."""
    by_name: dict[str, Definition] = {}
    current = Definition(0, 0)
    comments: list[str] = []
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "rule":
            current = by_name[token["rule"]] = Definition(*token.span())
            comments = []
        elif token.lastgroup != "blank":
            current.end = token.end()
            current.comments += comments
            comments = []
        elif token[0].startswith("#"):
            comments.append(token[0])
    return by_name


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [token for token in _TOKEN.finditer(text) if token.lastgroup != "blank"]
        self._tokens.reverse()
        self._references: list[re.Match[str]] = []

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._tokens:
            head = self._tokens.pop()
            if head.lastgroup != "rule":
                raise self._error(head, f"expected `name ::=`, found {head[0]!r:.40}")
            if head["rule"] in rules:
                raise self._error(head, f"the rule {head['rule']} is defined twice")
            rules[head["rule"]] = self._choice()
        for reference in self._references:
            if reference[0] not in rules:
                raise self._error(reference, f"the rule {reference[0]} is not defined")
        if ROOT not in rules:
            raise GrammarError("The grammar has no root rule. Begin it with `root ::= ...`.")
        return rules

    def _choice(self) -> Alternatives:
        alternatives: list[list[Item]] = [[]]
        while self._tokens and self._tokens[-1].lastgroup != "rule" and self._tokens[-1][0] != ")":
            token, items = self._tokens.pop(), alternatives[-1]
            if token[0] == "|":
                alternatives.append([])
            elif token.lastgroup == "repeat" and items:
                items.append(self._repeat(items.pop(), token))
            else:
                items.append(self._item(token))
        return Alternatives(alternatives)

    def _item(self, token: re.Match[str]) -> Item:
        if token.lastgroup == "name":
            self._references.append(token)
            return Reference(token[0])
        if token.lastgroup == "text":
            spellings = re.findall(_CHARACTER, token["text"], re.DOTALL)
            return Terminal(
                "".join(chr(self._code_point(spelling, token)) for spelling in spellings)
            )
        if token.lastgroup == "characters":
            return self._characters(token)
        if token.lastgroup == "token":
            return Token(token[0])
        if token[0] == ".":
            return Characters(((0, LAST_CODE_POINT),))
        if token[0] == "(":
            group = self._choice()
            if not self._tokens or self._tokens.pop()[0] != ")":
                raise self._error(token, "a bracket is not closed")
            return group
        raise self._error(token, _HINTS.get(token[0], f"{token[0]!r} cannot stand here"))

    def _repeat(self, item: Item, token: re.Match[str]) -> Repeat:
        if token[0] in _REPEATS:
            return Repeat(item, *_REPEATS[token[0]])
        least = int(token["least"])
        if token["comma"] and not token["most"]:
            return Repeat(item, least, None)
        if (most := int(token["most"] or least)) < least:
            raise self._error(token, f"the repetition {token[0]} runs backwards")
        return Repeat(item, least, most)

    def _characters(self, token: re.Match[str]) -> Characters:
        body = token["characters"]
        ranges = tuple(
            (self._code_point(low, token), self._code_point(high or low, token))
            for low, high in _RANGE.findall(body.removeprefix("^"))
        )
        if any(low > high for low, high in ranges):
            raise self._error(token, f"a range in {token[0]:.40} runs backwards")
        if body == "^":
            return Characters(((0, LAST_CODE_POINT),))
        return Characters(ranges, negated=body.startswith("^"))

    def _code_point(self, spelling: str, token: re.Match[str]) -> int:
        if len(spelling) == 1:
            return ord(spelling)
        if len(spelling) > 2 and (code_point := int(spelling[2:], 16)) <= LAST_CODE_POINT:
            return code_point
        if spelling[1] in _ESCAPES:
            return ord(_ESCAPES[spelling[1]])
        raise self._error(token, f"{spelling} is not an escape that GBNF has")

    def _error(self, token: re.Match[str], problem: str) -> GrammarError:
        line = self._text.count("\n", 0, token.start()) + 1
        return GrammarError(f"The grammar has a syntax error at line {line}: {problem}.")
