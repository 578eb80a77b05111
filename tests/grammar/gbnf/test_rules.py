import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodescope.errors import GrammarError
from decodescope.grammar.gbnf.rules import Alternatives, Reference, Repeat, Terminal, prune

NAMES = ["root", "a", "b", "c"]
ITEMS = st.recursive(
    st.sampled_from([Terminal("x"), *map(Reference, NAMES)]),
    lambda inner: (
        st.builds(Repeat, inner, st.integers(0, 1), st.none())
        | st.builds(Alternatives, st.lists(st.lists(inner, max_size=2), min_size=1, max_size=2))
    ),
    max_leaves=4,
)
BODIES = st.builds(
    Alternatives, st.lists(st.lists(ITEMS, min_size=1, max_size=2), min_size=1, max_size=2)
)


def ends(item, rules, under_way):
    """By search: a shortest derivation never has a rule within itself."""
    if isinstance(item, Reference):
        return item.name not in under_way and ends(rules[item.name], rules, under_way | {item.name})
    if isinstance(item, Repeat):
        return not item.least or ends(item.item, rules, under_way)
    if isinstance(item, Terminal):
        return True
    return any(all(ends(one, rules, under_way) for one in items) for items in item.alternatives)


@given(st.fixed_dictionaries(dict.fromkeys(NAMES, BODIES)))
def test_pruning_keeps_the_rules_that_can_end(rules):
    expected = {name for name in NAMES if ends(Reference(name), rules, frozenset())}
    if "root" in expected:
        assert set(prune(rules)) == expected
    else:
        with pytest.raises(GrammarError, match="no sentences"):
            prune(rules)


def test_a_long_chain_is_read_a_few_times_in_either_order():
    reads = []

    class DrawnRow(list):
        def __iter__(self):
            reads.append(1)
            return super().__iter__()

    chain = [(f"r{at}", Alternatives(DrawnRow([[Reference(f"r{at + 1}")]]))) for at in range(500)]
    chain += [("r500", Alternatives([[]])), ("root", Alternatives([[Reference("r0")]]))]
    for rules in (chain, chain[::-1]):
        reads.clear()
        assert len(prune(dict(rules))) == 502 and len(reads) <= 3 * 500
