"""Questions about rules that several rewrites ask."""

from collections.abc import Callable, Iterable, Iterator
from graphlib import TopologicalSorter
from itertools import chain, count, islice

from decodescope.grammar.gbnf.rules import Alternatives, Item, Reference, Repeat, Rules, Terminal

Items = list[Item]


class TooLargeError(Exception):
    """The rewritten rule would take too long to make, or be too long for an engine."""


def items_within(item: Item) -> Iterator[Item]:
    """The item itself, and all that it holds."""
    yield item
    if isinstance(item, Repeat):
        yield from items_within(item.item)
    elif isinstance(item, Alternatives):
        for items in item.alternatives:
            for inner in items:
                yield from items_within(inner)


def size_up_to(most: int, items: Iterable[Item]) -> int:
    """How many items they are, with all that they hold. The count stops at `most`."""
    return sum(1 for _ in islice(chain.from_iterable(map(items_within, items)), most))


def names_within(item: Item) -> set[str]:
    return {inner.name for inner in items_within(item) if isinstance(inner, Reference)}


def without_recursion(rules: Rules) -> set[str]:
    """The rules that can be written out in full, since they lead to no cycle."""
    referenced, plain = {name: names_within(body) for name, body in rules.items()}, set[str]()
    while more := {name for name in referenced.keys() - plain if referenced[name] <= plain}:
        plain |= more
    return plain


def innermost_first(rules: Rules, names: Iterable[str]) -> list[str]:
    """Each before the rules that refer to it. Recursive rules have no such order, and come last."""
    plain = without_recursion(rules)
    referenced = {name: sorted(names_within(rules[name])) for name in rules if name in plain}
    place = {name: at for at, name in enumerate(TopologicalSorter(referenced).static_order())}
    return sorted(names, key=lambda name: place.get(name, len(place)))


def nullable_rules(rules: Rules) -> set[str]:
    """The rules that can match the empty text."""
    nullable: set[str] = set()
    while more := {name for name in rules.keys() - nullable if can_be_empty(rules[name], nullable)}:
        nullable |= more
    return nullable


def can_be_empty(item: Item, nullable: set[str]) -> bool:
    match item:
        case Terminal(text):
            return not text
        case Reference(name):
            return name in nullable
        case Repeat(inner, least, _):
            return not least or can_be_empty(inner, nullable)
        case Alternatives(alternatives):
            return any(
                all(can_be_empty(inner, nullable) for inner in items) for items in alternatives
            )
    return False


def grouped(alternatives: list[Items]) -> Item:
    """With no more brackets than it needs."""
    if len(alternatives) == 1 and len(alternatives[0]) == 1:
        return alternatives[0][0]
    return Alternatives(alternatives)


def spliced(alternatives: list[Items]) -> Items:
    """The choice, as items of a longer sequence."""
    return alternatives[0] if len(alternatives) == 1 else [Alternatives(alternatives)]


def with_each_choice(
    body: Alternatives, change: Callable[[list[Items]], list[Items]]
) -> Alternatives:
    """Changes the rule's own alternatives and those of each group in it, the innermost first."""

    def visit(item: Item) -> Item:
        if isinstance(item, Repeat):
            return Repeat(visit(item.item), item.least, item.most)
        return with_each_choice(item, change) if isinstance(item, Alternatives) else item

    return Alternatives(change([list(map(visit, items)) for items in body.alternatives]))


class Names:
    """Names for new rules, after the rule that they serve."""

    def __init__(self, rules: Rules) -> None:
        self._taken = set(rules)

    def after(self, owner: str) -> Iterator[str]:
        for number in count(1):
            if (name := f"{owner}-{number}") not in self._taken:
                self._taken.add(name)
                yield name
