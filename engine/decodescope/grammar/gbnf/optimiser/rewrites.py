"""Each rewrite gives one rule a new body that matches the same texts, by a law of regular
expressions or by putting a rule's body in the place of its name. So any mix of them is sound.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from decodescope.formatting import common_prefix_length
from decodescope.grammar.gbnf.optimiser.automaton import deterministic
from decodescope.grammar.gbnf.optimiser.shapes import (
    Items,
    Names,
    TooLargeError,
    can_be_empty,
    grouped,
    items_within,
    nullable_rules,
    size_up_to,
    spliced,
    with_each_choice,
    without_recursion,
)
from decodescope.grammar.gbnf.rules import Alternatives, Item, Reference, Repeat, Rules, Terminal

# llama.cpp reads a larger count as no limit at all.
_MAX_COUNT = 2000
_SMALL_RULE_ITEMS = 16
_MAX_UNFOLDINGS = 20
# Past these a rule is left as it is. Writing rules into each other can double them at every step.
_MAX_UNFOLDED_ITEMS, _MAX_PATCH_ITEMS = 20_000, 500_000
_MAX_COPIES = 8


class Rewriter:
    """Each method returns the rule's new body under its name, and any new rules that it needs."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._names = rules, Names(rules)
        # The work that has gone into the rule whose left recursion is being removed.
        self._unfolded_items = 0

    def remove_left_recursion(self, name: str) -> Rules:
        """a ::= a x | y becomes a ::= y x*."""
        if not any(self._may_lead({name}, items) for items in self._rules[name].alternatives):
            return {}
        self._unfolded_items = 0
        return {name: Alternatives(self._without_left_recursion(name, set()))}

    def merge_repetitions(self, name: str) -> Rules:
        """x? x? x? becomes x{0,3}, which engines nest as (x (x x?)?)?."""
        return {name: with_each_choice(self._rules[name], lambda ways: [*map(_merged, ways)])}

    def factor_prefixes(self, name: str) -> Rules:
        """x y | x z becomes x (y | z), inside strings too."""
        return {name: with_each_choice(self._rules[name], _factored)}

    def loop_by_recursion(self, name: str) -> Rules:
        """(x | y)* z becomes a rule r ::= x r | y r | z."""
        added: Rules = {}
        names = self._names.after(name)
        body = with_each_choice(
            self._rules[name], lambda ways: [self._recursed(items, names, added) for items in ways]
        )
        return {name: body} | added

    def loop_by_repetition(self, name: str) -> Rules:
        """a ::= x a | y becomes a ::= x* y."""
        itself, alternatives = Reference(name), self._rules[name].alternatives
        steps = [items[:-1] for items in alternatives if items[-1:] == [itself] and items[:-1]]
        ends = [items for items in alternatives if items[-1:] != [itself]]
        if not steps or not ends:
            return {}
        return {name: Alternatives([[Repeat(grouped(steps), 0, None), *spliced(ends)]])}

    def inline_small_rules(self, name: str) -> Rules:
        def inlined(item: Item) -> Items:
            if isinstance(item, Repeat):
                return [Repeat(grouped([inlined(item.item)]), item.least, item.most)]
            return spliced(self._unfolded(item)) if isinstance(item, Reference) else [item]

        def change(alternatives: list[Items]) -> list[Items]:
            return [[new for item in items for new in inlined(item)] for items in alternatives]

        return {name: with_each_choice(self._rules[name], change)}

    def make_deterministic(self, name: str) -> Rules:
        return deterministic(name, self._rules, self._plain, self._names.after(name))

    @cached_property
    def _plain(self) -> set[str]:
        return without_recursion(self._rules)

    @cached_property
    def _nullable(self) -> set[str]:
        return nullable_rules(self._rules)

    def _unfolded(self, item: Item) -> list[Items]:
        """The alternatives of a group or of a small rule; or else the item alone."""
        if isinstance(item, Reference) and item.name in self._plain:
            body = self._rules[item.name]
            item = body if len(list(items_within(body))) <= _SMALL_RULE_ITEMS else item
        return item.alternatives if isinstance(item, Alternatives) else [[item]]

    def _recursed(self, items: Items, names: Iterator[str], added: Rules) -> Items:
        for at, item in enumerate(items):
            if not isinstance(item, Repeat) or item.most is not None or item.least > _MAX_COPIES:
                continue
            # A step that can be empty would make the new rule left-recursive.
            if not can_be_empty(item.item, self._nullable):
                loop = Reference(next(names))
                steps = [[*step, loop] for step in self._unfolded(item.item)]
                rest = self._recursed(items[at + 1 :], names, added)
                added[loop.name] = Alternatives([*steps, rest])
                if can_be_empty(added[loop.name], self._nullable):
                    self._nullable.add(loop.name)
                return [*items[:at], *[item.item] * item.least, loop]
        return items

    def _without_left_recursion(self, name: str, outer: set[str]) -> list[Items]:
        """Paull's algorithm. `outer` are the rules that this one is being written into.

        A rule loses its own left recursion before it is written into another, since otherwise it
        would open up for ever.
        """
        itself, alternatives = Reference(name), self._rules[name].alternatives
        names = outer | {name}
        for _ in range(_MAX_UNFOLDINGS):
            unfolded = [each for items in alternatives for each in self._led_by(names, items)]
            if unfolded == alternatives:
                break
            alternatives = unfolded
            self._unfolded_items += size_up_to(_MAX_UNFOLDED_ITEMS, [Alternatives(unfolded)])
            if self._unfolded_items >= _MAX_UNFOLDED_ITEMS:
                raise TooLargeError
        tails = [items[1:] for items in alternatives if items[:1] == [itself] and items[1:]]
        starts = [items for items in alternatives if items[:1] != [itself]]
        if not starts or len(starts) == len(alternatives):
            return alternatives if outer else self._rules[name].alternatives
        loop = [Repeat(grouped(tails), 0, None)] if tails else []
        return [[*spliced(starts), *loop]]

    def _led_by(self, names: set[str], items: Items) -> list[Items]:
        """Opens the first item, if one of the names may be hidden at its start."""
        if not items or not self._may_lead(names, items):
            return [items]
        first, rest = items[0], items[1:]
        match first:
            case Reference(other) if other in names:
                return [items]
            case Reference(other):
                openings = self._without_left_recursion(other, names)
            case Alternatives(alternatives):
                openings = alternatives
            case Repeat(inner, least, most) if most != 0:
                fewer = Repeat(inner, max(0, least - 1), most and most - 1)
                openings = [[inner] if most == 1 else [inner, fewer]] + ([] if least else [[]])
            case _:
                openings = [[]]
        return [[*opening, *rest] for opening in openings]

    def _may_lead(self, names: set[str], items: Items) -> bool:
        seen: set[str] = set()
        unread = [items]
        while unread:
            for item in unread.pop():
                match item:
                    case Reference(other) if other not in seen:
                        seen.add(other)
                        unread += self._rules[other].alternatives
                    case Repeat(inner, _, _):
                        unread.append([inner])
                    case Alternatives(alternatives):
                        unread += alternatives
                if not can_be_empty(item, self._nullable):
                    break
        return not names.isdisjoint(seen)


def _merged(items: Items) -> Items:
    merged: Items = []
    for item in map(_unnested, items):
        if merged:
            last, this = _as_repeat(merged[-1]), _as_repeat(item)
            most = None if last.most is None or this.most is None else last.most + this.most
            least = last.least + this.least
            if last.item == this.item and least != most and (most or least) <= _MAX_COUNT:
                merged[-1] = Repeat(this.item, least, most)
                continue
        merged.append(item)
    return merged


def _as_repeat(item: Item) -> Repeat:
    return item if isinstance(item, Repeat) else Repeat(item, 1, 1)


def _unnested(item: Item) -> Item:
    """(x?){5} becomes x{0,5}, and (x+)* becomes x*."""
    match item:
        case Repeat(Alternatives([[Repeat(inner, least, most)]]) | Repeat(inner, least, most)):
            # From an inner count of 0 or 1, every total between the extremes can be made.
            if least <= 1 and 0 not in (most, item.most):
                total = None if most is None or item.most is None else most * item.most
                if (total or 0) <= _MAX_COUNT:
                    return Repeat(inner, least * item.least, total)
    return item


def _factored(alternatives: list[Items]) -> list[Items]:
    by_start: dict[str, list[Items]] = {}
    for items in alternatives:
        items = [item for item in items if item != Terminal("")]
        while items and isinstance(items[0], Alternatives) and len(items[0].alternatives) == 1:
            items = [*items[0].alternatives[0], *items[1:]]
        first = items[0] if items else None
        start = first.text[:1] if isinstance(first, Terminal) else repr(first)
        by_start.setdefault(start, []).append(items)
    if len(by_start) == len(alternatives):
        return alternatives
    return [
        alike[0] if len(alike) == 1 or not alike[0] else _shared(alike)
        for alike in by_start.values()
    ]


def _shared(alike: list[Items]) -> Items:
    """Sequences that start alike, as one."""
    first, rests = alike[0][0], [items[1:] for items in alike]
    if texts := [items[0].text for items in alike if isinstance(items[0], Terminal)]:
        # What the first and the last in order share, all of them do.
        first = Terminal(texts[0][: common_prefix_length(min(texts), max(texts))])
        rests = [
            [Terminal(text[len(first.text) :]), *rest] if text != first.text else rest
            for text, rest in zip(texts, rests, strict=True)
        ]
    return [first, *spliced(_factored(rests))]


class Rewrite(NamedTuple):
    # What was done, to follow the names of the rules that it was done to.
    description: str
    apply: Callable[[Rewriter, str], Rules]


# In the order that they are tried: those that leave a grammar most like itself come first.
REWRITES = {
    "left_recursion": Rewrite("left recursion removed", Rewriter.remove_left_recursion),
    "optional_chain": Rewrite("a chain of optionals nested", Rewriter.merge_repetitions),
    "common_prefixes": Rewrite("common prefixes factored", Rewriter.factor_prefixes),
    "right_recursion": Rewrite("repetition written as right recursion", Rewriter.loop_by_recursion),
    "repetition": Rewrite("right recursion written as repetition", Rewriter.loop_by_repetition),
    "inlining": Rewrite("small rules inlined", Rewriter.inline_small_rules),
    "deterministic": Rewrite(
        "written as one rule for each state, so that a text can be read in only one way",
        Rewriter.make_deterministic,
    ),
}


def each_patch(kind: str, rules: Rules) -> Iterator[tuple[str, Rules]]:
    """Each rule that the rewrite changes, and what takes its place."""
    rewriter = Rewriter(rules)
    for name, body in rules.items():
        try:
            patch = REWRITES[kind].apply(rewriter, name)
            fits = size_up_to(_MAX_PATCH_ITEMS, patch.values()) < _MAX_PATCH_ITEMS
        except (RecursionError, TooLargeError):
            continue
        if fits and patch.get(name, body) != body:
            yield name, patch
