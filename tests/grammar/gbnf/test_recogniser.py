"""The recogniser of GBNF, against Python's regular expressions and answers worked out on paper."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser
from matchers import matches

TEXTS = ["".join(text) for length in range(6) for text in itertools.product("ab", repeat=length)]
# Each is the same language in GBNF and as a regex.
PAIRS = st.recursive(
    st.sampled_from(
        [('"a"', "a"), ('"ab"', "ab"), ('""', ""), ("[^a]", "[^a]"), ("[a-b]", "[a-b]")]
    ),
    lambda inner: st.one_of(
        st.builds(lambda x, y: (f"{x[0]} {y[0]}", x[1] + y[1]), inner, inner),
        st.builds(lambda x, y: (f"({x[0]} | {y[0]})", f"(?:{x[1]}|{y[1]})"), inner, inner),
        st.builds(
            lambda x, times: (f"({x[0]}){times}", f"(?:{x[1]}){times}"),
            inner,
            st.sampled_from(["*", "+", "?", "{2}", "{1,3}", "{2,}", "{0}"]),
        ),
    ),
    max_leaves=6,
)


@given(PAIRS)
def test_it_matches_what_the_same_regex_does(pair):
    recogniser = Recogniser(parse_gbnf(f"root ::= {pair[0]}"))
    assert [matches(recogniser, text) for text in TEXTS] == [
        bool(re.fullmatch(pair[1], text)) for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("rules", "is_in"),
    [
        (
            'root ::= "a" root "b" | ""',
            lambda text: text == "a" * text.count("b") + "b" * text.count("a"),
        ),
        ('root ::= root "a" | "b"', lambda text: text == "b" + "a" * (len(text) - 1)),
        ('root ::= root root | "a" | ""', lambda text: "b" not in text),
        ('root ::= x x "b"\nx ::= y\ny ::= "a" |', lambda text: text in ("b", "ab", "aab")),
    ],
)
def test_recursion_of_every_kind(rules, is_in):
    recogniser = Recogniser(parse_gbnf(rules))
    assert [matches(recogniser, text) for text in TEXTS] == list(map(is_in, TEXTS))


def test_a_text_that_no_ending_can_mend_has_no_state():
    recogniser = Recogniser(parse_gbnf('root ::= "ab" | "b" never\nnever ::= "b" never'))
    assert [recogniser.after(recogniser.start, text) is None for text in ("a", "b", "aa")] == [
        False,
        True,
        True,
    ]
