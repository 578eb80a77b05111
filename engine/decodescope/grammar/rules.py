"""Context-free rules, and which of them can ever finish."""

from dataclasses import dataclass
from typing import TypeAlias

from decodescope.errors import GrammarError

ROOT = "root"
LAST_CODE_POINT = 0x10FFFF


@dataclass(frozen=True)
class Terminal:
    text: str


@dataclass(frozen=True)
class Characters:
    ranges: tuple[tuple[int, int], ...]
    negated: bool = False

    def is_empty(self) -> bool:
        if not self.negated:
            return not self.ranges
        first_free = 0
        for low, high in sorted(self.ranges):
            if low <= first_free:
                first_free = max(first_free, high + 1)
        return first_free > LAST_CODE_POINT


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Repeat:
    item: "Item"
    least: int
    most: int | None


@dataclass(frozen=True)
class Alternatives:
    alternatives: list[list["Item"]]


Item: TypeAlias = Terminal | Characters | Reference | Repeat | Alternatives
Rules: TypeAlias = dict[str, Alternatives]


def prune(rules: Rules) -> Rules:
    """Drop what can never finish: engines would let a model walk in and run for ever."""
    finishing: set[str] = set()
    # Rules are mostly written top down, so going bottom up needs few rounds.
    waiting = list(reversed(rules))
    while True:
        finishing.update(name for name in waiting if _finishes(rules[name], finishing))
        still_waiting = [name for name in waiting if name not in finishing]
        if len(still_waiting) == len(waiting):
            break
        waiting = still_waiting
    if ROOT not in finishing:
        raise GrammarError(
            "The grammar has no sentences: no finite text matches it, so no output could ever "
            "end. Give each recursive rule a way out."
        )
    return {name: _pruned(rule, finishing) for name, rule in rules.items() if name in finishing}


def _finishes(item: Item, finishing: set[str]) -> bool:
    match item:
        case Terminal():
            return True
        case Characters():
            return not item.is_empty()
        case Reference(name):
            return name in finishing
        case Repeat(inner, least, _):
            return least == 0 or _finishes(inner, finishing)
        case Alternatives(alternatives):
            return any(
                all(_finishes(inner, finishing) for inner in items) for items in alternatives
            )


def _pruned(choice: Alternatives, finishing: set[str]) -> Alternatives:
    def keep(item: Item) -> Item:
        if isinstance(item, Alternatives):
            return _pruned(item, finishing)
        if not isinstance(item, Repeat):
            return item
        if item.most == 0 or not _finishes(item.item, finishing):
            return Terminal("")
        return Repeat(keep(item.item), item.least, item.most)

    return Alternatives(
        [
            [keep(item) for item in items]
            for items in choice.alternatives
            if all(_finishes(item, finishing) for item in items)
        ]
    )
