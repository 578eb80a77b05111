"""Context-free rules, and which of them can ever finish."""

from collections import defaultdict
from collections.abc import Iterable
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

    def holds(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.negated

    def is_empty(self) -> bool:
        if not self.negated:
            return not self.ranges
        first_free = 0
        for low, high in sorted(self.ranges):
            if low <= first_free:
                first_free = max(first_free, high + 1)
        return first_free > LAST_CODE_POINT


def edges_of(classes: Iterable[Characters]) -> list[int]:
    """The code points at which any class may begin or cease to hold."""
    edges = {edge for one in classes for low, high in one.ranges for edge in (low, high + 1)}
    return sorted((edges | {0}) - {LAST_CODE_POINT + 1})


@dataclass(frozen=True)
class Token:
    """One token of the model, whatever its text; or, if negated, any one but that."""

    # As GBNF writes it: <think>, <[42]> or !<[42]>.
    spelling: str

    @property
    def negated(self) -> bool:
        return self.spelling.startswith("!")

    @property
    def name(self) -> str:
        return self.spelling.removeprefix("!")

    @property
    def id(self) -> int | None:
        """None for one that is named by its text, brackets included."""
        return int(self.name[2:-2]) if self.name.startswith("<[") else None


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


Item: TypeAlias = Terminal | Characters | Token | Reference | Repeat | Alternatives
Rules: TypeAlias = dict[str, Alternatives]
# A rule by its name, or a group in brackets by its id.
_Choice: TypeAlias = str | int
_NEVER = -1


def prune(rules: Rules) -> Rules:
    """Drop what can never finish: engines would let a model walk in and run for ever."""
    finishing = _finishing(rules)
    if ROOT not in finishing:
        raise GrammarError(
            "The grammar has no sentences: no finite text matches it, so no output could ever "
            "end. Give each recursive rule a way out."
        )
    return {name: _pruned(rule, finishing) for name, rule in rules.items() if name in finishing}


@dataclass
class _Sequence:
    choice: _Choice
    # How many of its items are not yet known to finish.
    unproved: int


def _finishing(rules: Rules) -> set[_Choice]:
    """In linear time: a choice finishes once any of its sequences has no unproved item left."""
    users: dict[_Choice, list[_Sequence]] = defaultdict(list)
    proved: list[_Choice] = []
    unread: list[tuple[_Choice, Alternatives]] = list(rules.items())
    while unread:
        choice, body = unread.pop()
        for items in body.alternatives:
            needs = [need for item in items if (need := _need(item)) is not None]
            sequence = _Sequence(choice, len(needs))
            for need in needs:
                users[need].append(sequence)
            if not needs:
                proved.append(choice)
            unread += [
                (id(group), group)
                for group in map(_repeated, items)
                if isinstance(group, Alternatives)
            ]
    finishing = set()
    while proved:
        finishing.add(choice := proved.pop())
        for sequence in users.pop(choice, ()):
            sequence.unproved -= 1
            if not sequence.unproved:
                proved.append(sequence.choice)
    return finishing


def _repeated(item: Item) -> Item:
    return _repeated(item.item) if isinstance(item, Repeat) else item


def _need(item: Item) -> _Choice | None:
    """The choice that must finish for the item to, if there is one."""
    match item:
        case Terminal() | Token():
            return None
        case Characters():
            return _NEVER if item.is_empty() else None
        case Reference(name):
            return name
        case Repeat(inner, least, _):
            return _need(inner) if least else None
        case Alternatives():
            return id(item)


def _finishes(item: Item, finishing: set[_Choice]) -> bool:
    return (need := _need(item)) is None or need in finishing


def _pruned(choice: Alternatives, finishing: set[_Choice]) -> Alternatives:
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
