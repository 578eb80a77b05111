"""Whether a text matches GBNF's rules, or still could. It needs no engine and no tokenizer.

It is Earley's algorithm, so any rules will do. Equal sets of items are shared, and remember where
each character leads, so that a long string or number costs one look-up a character.
"""

import math
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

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
    Token,
    prune,
)

# A rule by its name, a group or a repetition by its number, or one character.
_Symbol: TypeAlias = str | int | Characters
_START = -1
# In all the states that are kept, which then take about 100 MB.
_MAX_ITEMS = 500_000


@dataclass(eq=False)
class _Production:
    """A sequence of symbols, or one symbol repeated."""

    # The named rule that it is written in.
    rule: str
    head: str | int
    symbols: list[_Symbol]
    # How many symbols complete it, and how many it may take.
    least: int
    most: int | None
    repeats: bool = False

    def symbol_at(self, dot: int) -> _Symbol | None:
        return None if dot == self.most else self.symbols[0 if self.repeats else dot]

    def dot_after(self, dot: int) -> int:
        # Past the least of an endless repetition, the count no longer matters.
        return min(dot + 1, self.least) if self.most is None else dot + 1


class _Item(NamedTuple):
    production: _Production
    dot: int
    # None where it began in the state that holds it.
    origin: "State | None"


@dataclass(eq=False)
class State:
    """Where some text has led."""

    is_complete: bool
    # The items, by the symbol that they need next.
    waiting: dict[_Symbol, list[_Item]]
    following: dict[str, "State | None"] = field(default_factory=dict)

    @cached_property
    def expected(self) -> dict[Characters, set[str]]:
        """The characters that may come next, and the rules that ask for each."""
        return {
            symbol: {item.production.rule for item in items}
            for symbol, items in self.waiting.items()
            if isinstance(symbol, Characters)
        }


class Recogniser:
    def __init__(self, rules: Rules) -> None:
        self._productions: dict[str | int, list[_Production]] = {}
        for name, body in prune(rules).items():
            self._add_choice(name, name, body)
        self._nullable = self._find_nullable()
        self._states: dict[object, State] = {}
        self._item_count = 0
        self.start = self._close([_Item(_Production(ROOT, _START, [ROOT], 1, 1), 0, None)])

    def after(self, state: State | None, text: str, deadline: float = math.inf) -> State | None:
        """None once no ending can make the text match.

        Under ambiguous rules each character costs more than the last, so it raises TimeoutError
        once `time.monotonic()` is past the deadline.
        """
        for character in text:
            if state is None:
                break
            if character not in state.following:
                if time.monotonic() > deadline:
                    raise TimeoutError
                state.following[character] = self._scan(state, ord(character))
            state = state.following[character]
        return state

    def _add_choice(self, rule: str, head: str | int, choice: Alternatives) -> None:
        productions = self._productions[head] = []
        for items in choice.alternatives:
            symbols = [symbol for item in items for symbol in self._symbols(rule, item)]
            productions.append(_Production(rule, head, symbols, len(symbols), len(symbols)))

    def _symbols(self, rule: str, item: Item) -> list[_Symbol]:
        head = len(self._productions)
        match item:
            case Terminal(text):
                return [Characters(((code, code),)) for code in map(ord, text)]
            case Characters():
                return [item]
            case Token(spelling):
                raise GrammarError(f"A text does not show where the token {spelling} stands in it.")
            case Reference(name):
                return [name]
            case Alternatives():
                self._add_choice(rule, head, item)
            case Repeat(inner, least, most):
                productions = self._productions[head] = []
                if len(symbols := self._symbols(rule, inner)) != 1:
                    symbols = self._symbols(rule, Alternatives([[inner]]))
                productions.append(_Production(rule, head, symbols, least, most, repeats=True))
        return [head]

    def _find_nullable(self) -> set[_Symbol]:
        """The symbols that can match nothing."""
        productions = [each for of_rule in self._productions.values() for each in of_rule]
        users: dict[_Symbol, list[_Production]] = {}
        for production in productions:
            for symbol in production.symbols:
                users.setdefault(symbol, []).append(production)
        nullable: set[_Symbol] = set()
        unread = [production.head for production in productions if not production.least]
        while unread:
            if (symbol := unread.pop()) in nullable:
                continue
            nullable.add(symbol)
            for user in users.get(symbol, ()):
                if nullable.issuperset(user.symbols):
                    unread.append(user.head)
                    # Empty repetitions can make up any count, and are never counted one by one.
                    user.least = 0 if user.repeats else user.least
        return nullable

    def _scan(self, state: State, code: int) -> State | None:
        items = [
            item
            for symbol in state.waiting
            if isinstance(symbol, Characters) and symbol.holds(code)
            for item in _advanced(state, symbol)
        ]
        return self._close(items) if items else None

    def _close(self, unread: list[_Item]) -> State:
        seen: set[_Item] = set()
        waiting: dict[_Symbol, list[_Item]] = {}
        is_complete = False
        while unread:
            if (item := unread.pop()) in seen:
                continue
            seen.add(item)
            production, dot, origin = item
            if dot >= production.least:
                is_complete |= production.head == _START
                unread += _advanced(origin, production.head) if origin else ()
            if (symbol := production.symbol_at(dot)) is None:
                continue
            if symbol not in waiting and not isinstance(symbol, Characters):
                unread += (_Item(each, 0, None) for each in self._productions[symbol])
            waiting.setdefault(symbol, []).append(item)
            if symbol in self._nullable and not production.repeats:
                unread.append(_Item(production, dot + 1, origin))
        if self._item_count > _MAX_ITEMS:
            self._forget()
        key = is_complete, frozenset(item for items in waiting.values() for item in items)
        if key not in self._states:
            self._item_count += len(key[1])
        return self._states.setdefault(key, State(is_complete, waiting))

    def _forget(self) -> None:
        for state in self._states.values():
            state.following.clear()
        self._states.clear()
        self._item_count = 0


def _advanced(state: State, symbol: _Symbol) -> list[_Item]:
    return [
        _Item(production, production.dot_after(dot), origin or state)
        for production, dot, origin in state.waiting.get(symbol, ())
    ]
