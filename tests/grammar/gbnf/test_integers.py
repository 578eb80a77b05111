"""An integer's bounds as GBNF, held to jsonschema."""

import jsonschema
import pytest

from decodescope.grammar.gbnf.integers import bounded_integer
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 1, "maximum": 50},
        {"minimum": 0},
        {"maximum": -17},
        {"exclusiveMinimum": -120.5, "exclusiveMaximum": 1000},
        {"minimum": 100, "maximum": 100},
        {"minimum": 99.5, "maximum": 1111},
    ],
)
def test_it_takes_just_the_integers_within_them(bounds):
    recogniser = Recogniser(parse_gbnf(f"root ::= {bounded_integer(bounds)}"))

    def takes(text):
        state = recogniser.after(recogniser.start, text)
        return bool(state and state.is_complete)

    validator = jsonschema.Draft202012Validator(bounds)
    for number in (*range(-250, 1250), 10**15, -(10**15)):
        assert takes(str(number)) == validator.is_valid(number), number
    assert not takes("01") and not takes("-0")
