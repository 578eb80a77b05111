"""Finds the repetition in a GBNF, Lark or regex grammar that let an output loop, and bounds it.

It goes by experiment: the bounded grammar must take the output up to its loop, and not all of it.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from decodescope.grammar.formats import GrammarFormat
from decodescope.grammar.gbnf.parser import definitions
from decodescope.grammar.languages import Language, language_of

_ENDLESS = r"(?P<endless>[*+]|\{\s*(?P<least>[0-9]+)\s*,\s*\})"
_CLASS, _STRING = r"\[(?:\\.|[^\]\\])*\]", r'"(?:\\.|[^"\\])*"'
# Each skips what can hold a * or a + that repeats nothing.
_SCANNERS = {
    "gbnf": re.compile(rf"{_STRING}|{_CLASS}|#.*|(?P<rule>[\w-]+)\s*::=|{_ENDLESS}"),
    "lark": re.compile(rf"{_STRING}|{_CLASS}|\\.|//.*|(?m:^)[?!]?(?P<rule>\w+)\s*:|{_ENDLESS}"),
    "regex": re.compile(rf"\\.|{_CLASS}|{_ENDLESS}"),
}
_WHITESPACE = {" ": " ", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_DOUBLINGS = 7


class Bounded(NamedTuple):
    # None in a regex, which has no rules.
    rule: str | None
    # What the patch does, to follow "Change".
    change: str
    patched: str


def bound_loop(
    grammar_format: GrammarFormat, text: str, before: str, output: str, bound: int, deadline: float
) -> Bounded | None:
    """`before` is the part of `output` to keep. `bound` is doubled until that fits."""

    def takes(patch: Bounded, sample: str) -> bool | None:
        language = language_of(grammar_format, patch.patched)
        return language.allows(sample, deadline) if language else None

    bounds = [bound * 2**doubling for doubling in range(_DOUBLINGS)]
    for patches in (
        *_repetitions(grammar_format, text, bounds),
        *_whitespace_rules(grammar_format, text, bounds),
    ):
        for patch in patches:
            if takes(patch, output) is not False:
                break
            if takes(patch, before):
                return patch
    return None


def _repetitions(
    grammar_format: GrammarFormat, text: str, bounds: list[int]
) -> Iterator[Iterator[Bounded]]:
    def bounded(token: re.Match[str], rule: str | None) -> Iterator[Bounded]:
        least = int(token["least"] or token[0] == "+")
        for most in (bound for bound in bounds if bound > least):
            count = f"{{{least},{most}}}"
            line = text.count("\n", 0, token.start()) + 1
            column = token.start() - text.rfind("\n", 0, token.start())
            change = f"the `{token[0]}` at line {line}, column {column} to `{count}`"
            yield Bounded(rule, change, text[: token.start()] + count + text[token.end() :])

    rule = None
    for token in _SCANNERS[grammar_format].finditer(text) if grammar_format in _SCANNERS else ():
        rule = token.groupdict().get("rule") or rule
        if token["endless"]:
            yield bounded(token, rule)


def _whitespace_rules(
    grammar_format: GrammarFormat, text: str, bounds: list[int]
) -> Iterator[Iterator[Bounded]]:
    """GBNF's rules that repeat whitespace by recursion, as in `ws ::= ([ \\t\\n] ws)?`."""

    def bounded(rule: str, start: int, end: int, alone: Language) -> Iterator[Bounded]:
        def matches(sample: str) -> bool:
            state = alone.after(alone.start, sample, math.inf)
            return state is not None and alone.is_complete(state)

        whitespace = "".join(
            spelling for blank, spelling in _WHITESPACE.items() if matches(blank * 2)
        )
        for most in bounds if whitespace else ():
            body = f"{rule} ::= [{whitespace}]{{{int(not matches(''))},{most}}}"
            yield Bounded(rule, f"it to `{body}`", text[:start] + body + text[end:])

    for rule, definition in definitions(text).items() if grammar_format == "gbnf" else ():
        written = text[definition.start : definition.end]
        quoted = "".join(part[1:-1] for part in re.findall(f"{_STRING}|{_CLASS}", written))
        is_blank = re.fullmatch(r"(?: |\\[tnr])+", quoted)
        # It parses alone only if it names no other rule.
        if is_blank and (alone := language_of("gbnf", f"root ::= {rule}\n{written}")):
            yield bounded(rule, definition.start, definition.end, alone)
