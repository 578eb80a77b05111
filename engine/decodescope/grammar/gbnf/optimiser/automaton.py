"""Writes a rule as its smallest deterministic automaton, with a rule for each state.

An engine tracks every way in which the text so far can be read, and afterwards there is only one.
A reference to a recursive rule cannot be written out, so it is one letter of the alphabet.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from operator import ge
from typing import NamedTuple

from decodescope.grammar.gbnf.optimiser.shapes import Items, TooLargeError
from decodescope.grammar.gbnf.rules import (
    LAST_CODE_POINT,
    Alternatives,
    Characters,
    Item,
    Reference,
    Repeat,
    Rules,
    Terminal,
    edges_of,
)

_END = 0
# Past these the rule is left as it is: it would take too long, or be too long for an engine.
_MAX_NODES, _MAX_WORK, _MAX_STATES = 20_000, 3_000_000, 3000


class _State(NamedTuple):
    is_final: bool
    # From a letter's number to a state's.
    moves: dict[int, int]


class _Place(NamedTuple):
    """Where a node is in the rule. The optional copies of a repetition share one path."""

    path: tuple[int, ...] = ()
    # For each repetition around it that has a limit, how many more copies may follow.
    spare: tuple[int, ...] = ()

    def inside(self, step: int, *spare: int) -> "_Place":
        return _Place((*self.path, step), self.spare + spare)


class _Graph:
    """The rule as it is written. A node has one step over an item, or several over nothing."""

    def __init__(self, name: str, rules: Rules, plain: set[str]) -> None:
        self._rules, self._plain = rules, plain
        self.steps: dict[int, tuple[Item, int]] = {}
        self.skips: list[list[int]] = [[]]
        self._places = {_END: _Place((-1,))}
        self.start = self._before(rules[name], _END, _Place())

    def reached_from(self, nodes: list[int]) -> frozenset[int]:
        seen, unread = set(), list(nodes)
        while unread:
            if (node := unread.pop()) not in seen:
                seen.add(node)
                unread += self.skips[node]
        # Of two nodes at one place, that with more copies to spare allows all that the other does.
        best: dict[tuple[int, ...], dict[int, tuple[int, ...]]] = defaultdict(dict)
        for node in sorted(seen & self._places.keys(), key=self._places.__getitem__, reverse=True):
            path, spare = self._places[node]
            if not any(all(map(ge, other, spare)) for other in best[path].values()):
                best[path][node] = spare
        return frozenset(node for nodes in best.values() for node in nodes)

    def _node(self, *skips: int) -> int:
        if len(self.skips) > _MAX_NODES:
            raise TooLargeError
        self.skips.append(list(skips))
        return len(self.skips) - 1

    def _before(self, item: Item, node: int, place: _Place) -> int:
        """The node from which the item leads to this one."""
        match item:
            case Terminal(text):
                return self._through([Characters(((ord(c), ord(c)),)) for c in text], node, place)
            case Reference(name) if name in self._plain:
                return self._before(self._rules[name], node, place)
            case Alternatives(alternatives):
                numbered = enumerate(alternatives)
                return self._node(
                    *(self._through(inner, node, place.inside(n)) for n, inner in numbered)
                )
            case Repeat(inner, least, most):
                start = self._node(node)
                if most is None:
                    self.skips[start].append(self._before(inner, start, place.inside(-1)))
                for spare in range(least if most is None else most):
                    # How many copies must still follow this one.
                    owed = spare - (0 if most is None else most - least)
                    copy = self._before(inner, start, place.inside(max(owed, 0), spare))
                    start = self._node(copy, node) if owed < 0 else self._node(copy)
                return start
        self.steps[start := self._node()] = item, node
        self._places[start] = place
        return start

    def _through(self, items: Items, node: int, place: _Place) -> int:
        for at, item in reversed(list(enumerate(items))):
            node = self._before(item, node, place.inside(at))
        return node


def deterministic(name: str, rules: Rules, plain: set[str], names: Iterator[str]) -> Rules:
    """`plain` are the rules that may be written out."""
    graph = _Graph(name, rules, plain)
    letters, letters_of = _alphabet({item for item, _ in graph.steps.values()})
    states = _minimised(_subsets(graph, letters_of))
    if len(states) > _MAX_STATES:
        raise TooLargeError
    return _as_rules(states, letters, name, names)


def _alphabet(items: set[Item]) -> tuple[list[Item], dict[Item, list[int]]]:
    """Ranges of characters that no item tells apart, then the other items; and each item's own."""
    classes = [item for item in items if isinstance(item, Characters)]
    spans = [(low, past - 1) for low, past in pairwise([*edges_of(classes), LAST_CODE_POINT + 1])]
    letters: list[Item] = [Characters((span,)) for span in spans]
    letters_of: dict[Item, list[int]] = {
        item: [at for at, (low, _) in enumerate(spans) if item.holds(low)] for item in classes
    }
    for item in sorted(items.difference(classes), key=repr):
        letters_of[item] = [len(letters)]
        letters.append(item)
    return letters, letters_of


def _subsets(graph: _Graph, letters_of: dict[Item, list[int]]) -> list[_State]:
    subsets = [graph.reached_from([graph.start])]
    numbers, states, work = {subsets[0]: 0}, [], 0
    for subset in subsets:
        targets: dict[int, list[int]] = defaultdict(list)
        for node in subset - {_END}:
            item, target = graph.steps[node]
            for letter in letters_of[item]:
                targets[letter].append(target)
        moves = {}
        for letter in sorted(targets):
            if (reached := graph.reached_from(targets[letter])) not in numbers:
                numbers[reached] = len(subsets)
                subsets.append(reached)
            moves[letter] = numbers[reached]
            if (work := work + len(reached) + 10) > _MAX_WORK:
                raise TooLargeError
        states.append(_State(_END in subset, moves))
    return states


def _minimised(states: list[_State]) -> list[_State]:
    """Moore's algorithm: split groups of states until those of a group lead to the same groups."""
    groups, work = [0] * len(states), 0
    while True:
        numbers: dict[tuple[bool, tuple[tuple[int, int], ...]], int] = {}
        keys = (
            (is_final, tuple((letter, groups[to]) for letter, to in moves.items()))
            for is_final, moves in states
        )
        groups, before = [numbers.setdefault(key, len(numbers)) for key in keys], groups
        if groups == before:
            return [_State(is_final, dict(moves)) for is_final, moves in numbers]
        if (work := work + len(states)) > _MAX_WORK:
            raise TooLargeError


def _as_rules(states: list[_State], letters: list[Item], name: str, names: Iterator[str]) -> Rules:
    choices = [_choices(state, letters) for state in states]
    uses = Counter(target for moves in choices for _, target in moves)
    # A state with no choice in it is written where it is used, so that a word stays in one piece.
    inlined = {
        at
        for at, (moves, state) in enumerate(zip(choices, states, strict=True))
        if at and (not moves if state.is_final else len(moves) == uses[at] == 1)
    }
    named = {at: next(names) if at else name for at in range(len(states)) if at not in inlined}

    def sequence(item: Item, target: int) -> Items:
        items = [item]
        while target in inlined and choices[target]:
            [(item, target)] = choices[target]
            if isinstance(item, Terminal) and isinstance(last := items[-1], Terminal):
                items[-1] = Terminal(last.text + item.text)
            else:
                items.append(item)
        return [*items, Reference(named[target])] if target in named else items

    def body(at: int) -> Alternatives:
        alternatives = [sequence(item, target) for item, target in choices[at]]
        return Alternatives([*alternatives, []] if states[at].is_final else alternatives)

    return {rule: body(at) for at, rule in named.items()}


def _choices(state: _State, letters: list[Item]) -> list[tuple[Item, int]]:
    """With all the characters that lead to one state as one item."""
    ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
    others: list[tuple[Item, int]] = []
    for letter, target in state.moves.items():
        if not isinstance(item := letters[letter], Characters):
            others.append((item, target))
            continue
        [(low, high)], spans = item.ranges, ranges[target]
        if spans and spans[-1][1] + 1 == low:
            low = spans.pop()[0]
        spans.append((low, high))
    return [(_as_item(spans), target) for target, spans in ranges.items()] + others


def _as_item(ranges: list[tuple[int, int]]) -> Item:
    low, high = ranges[0][0], ranges[-1][1]
    if low == high:
        return Terminal(chr(low))
    gaps = [(end + 1, start - 1) for (_, end), (start, _) in pairwise([(-1, -1), *ranges])]
    gaps = [(start, end) for start, end in gaps if start <= end]
    if high == LAST_CODE_POINT and gaps:
        return Characters(tuple(gaps), negated=True)
    return Characters(tuple(ranges))
