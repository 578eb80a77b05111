"""Which of a grammar's rules were at work at each token of a text."""

import codecs
import math
import re
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from decodescope.errors import GrammarError
from decodescope.grammar.formats import GrammarFormat
from decodescope.grammar.gbnf.lark_parser import parse_lark
from decodescope.grammar.gbnf.parser import definitions, parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser, State


class RuleReader(NamedTuple):
    recogniser: Recogniser
    # The first and last line of each of the user's rules, from 1.
    lines: dict[str, tuple[int, int]]

    def active(self, pieces: Iterable[bytes], deadline: float = math.inf) -> list[Sequence[str]]:
        """Before each piece and after the last, the rules that could take the next character.

        A mask costs what it takes to try the vocabulary on these. After a piece that the grammar
        does not allow there are none. It raises TimeoutError past the deadline.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        states: list[State | None] = [self.recogniser.start]
        for piece in pieces:
            states.append(self.recogniser.after(states[-1], decoder.decode(piece), deadline))
        names = {state: self._names(state) for state in set(states)}
        return [names[state] for state in states]

    def _names(self, state: State | None) -> list[str]:
        return sorted(self.lines.keys() & set().union(*state.expected.values())) if state else []


@lru_cache(16)
def rule_reader(grammar_format: GrammarFormat, text: str) -> RuleReader | None:
    """None for a grammar that has no named rules, or whose syntax is not known here."""
    try:
        if grammar_format == "gbnf":
            rules, lines = parse_gbnf(text), rule_lines(text)
        elif grammar_format == "lark":
            rules, spans = parse_lark(text)
            lines = _lines(text, spans)
        else:
            return None
        recogniser = Recogniser(rules)
    except (GrammarError, RecursionError):
        return None
    return RuleReader(recogniser, lines)


def rule_lines(gbnf: str) -> dict[str, tuple[int, int]]:
    return _lines(gbnf, {name: (at.start, at.end) for name, at in definitions(gbnf).items()})


def _lines(text: str, spans: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    starts = [0, *(line_end.end() for line_end in re.finditer("\n", text))]
    return {name: (bisect(starts, a), bisect(starts, b - 1)) for name, (a, b) in spans.items()}


def shared_out(active: Iterable[Sequence[str]], costs: Iterable[float]) -> dict[str, float]:
    """Each token's cost, split evenly among its rules. The costliest rule comes first."""
    totals: dict[str, float] = {}
    for names, cost in zip(active, costs, strict=False):
        for name in names:
            totals[name] = totals.get(name, 0) + cost / len(names)
    return dict(sorted(totals.items(), key=lambda total: -total[1]))
