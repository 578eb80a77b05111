import itertools
import math

import pytest

from decodescope.grammar.gbnf.active_rules import rule_reader, shared_out
from decodescope.grammar.languages import language_of
from matchers import matches

GBNF = """# A list
root ::= "[" item ("," item)*
  "]"
item ::= word | [0-9]
word ::= "é" [a-z]*
"""
LARK = """%import common.INT %llguidance {}
%ignore " "
start: "[" item ("," item)* "]"  // A list
?item: WORD
     | INT -> number
WORD: /a[^\\W\\d]*/i "!"~0..2
"""


def test_the_rules_at_each_token_of_a_gbnf():
    reader = rule_reader("gbnf", GBNF)
    assert reader.lines == {"root": (2, 3), "item": (4, 4), "word": (5, 5)}
    active = reader.active([b"[", b"\xc3", b"\xa9a", b"!"])
    assert active == [["root"], ["item", "word"], ["item", "word"], ["root", "word"], []]
    assert shared_out(active, [1, 2, 2, 10, 99]) == {"word": 7, "root": 6, "item": 2}


def test_the_rules_at_each_token_of_a_lark_grammar():
    reader = rule_reader("lark", LARK)
    assert (reader.lines["item"], reader.lines["INT"]) == ((4, 5), (1, 1))
    assert reader.active([b"[ ", b"Ab"])[1:] == [
        ["%ignore", "INT", "WORD"],
        ["%ignore", "WORD", "start"],
    ]


def test_lark_is_read_as_llguidance_reads_it():
    ours, theirs = (
        rule_reader("lark", LARK).recogniser,
        language_of("lark", LARK.replace(" %llguidance {}", "")),
    )
    texts = [f"[{''.join(own)}]" for own in itertools.product(["A", "1", ",", " ", "!"], repeat=4)]
    matched = [
        (state := theirs.after(theirs.start, text, math.inf)) is not None
        and theirs.is_complete(state)
        for text in texts
    ]
    assert [matches(ours, text) for text in texts] == matched and any(matched)


@pytest.mark.parametrize(
    "text", ["start: %json {}", "start: <think>", "start: /(?=a)/", "a: b", "%declare A"]
)
def test_lark_that_is_not_known_here_has_no_rules(text):
    assert rule_reader("lark", text) is None
