"""Each rewrite keeps the language, by a list of short sentences that shares no code with it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decodescope.grammar.gbnf.optimiser.editing import misread_rules, patched
from decodescope.grammar.gbnf.optimiser.rewrites import REWRITES, each_patch
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser
from decodescope.grammar.gbnf.rules import Alternatives, Characters, Reference, Repeat, Terminal
from decodescope.grammar.gbnf.walks import first_difference, random_text
from matchers import matches

LONGEST = 4
ITEMS = st.recursive(
    st.sampled_from(['"a"', '"b"', '"ab"', '"aa"', '""', "[ab]", "[^a]", "root", "x", "y", "y"]),
    lambda inner: st.one_of(
        st.builds("{} {}".format, inner, inner),
        st.builds("({} | {})".format, inner, inner),
        st.builds("({0})? ({0})?".format, inner),
        st.builds(
            "({}){}".format,
            inner,
            st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{0,3}", "{2,}"]),
        ),
    ),
    max_leaves=4,
)
BODIES = st.lists(ITEMS, min_size=1, max_size=3).map(" | ".join)
PLAIN = st.sampled_from(['"a"+ "b"?', '"a" | "ab"', '[ab]? "c"', '"b" y | ""'])
GRAMMARS = st.builds("root ::= {}\nx ::= {}\ny ::= {}\n".format, BODIES, BODIES, PLAIN)


def short_sentences(text):
    """Of each rule, by growing their sets until none changes."""
    rules = parse_gbnf(text)
    known = {name: set() for name in rules}

    def joined(starts, ends):
        return {a + b for a in starts for b in ends if len(a) + len(b) <= LONGEST}

    def of(item):
        sentences = {""}
        match item:
            case Terminal(value):
                return joined(sentences, {value})
            case Characters(ranges, negated):
                return {c for c in "abc" if any(a <= ord(c) <= b for a, b in ranges) != negated}
            case Reference(name):
                return known[name]
            case Repeat(inner, least, most):
                once, counts = of(inner), [sentences]
                for _ in range(least + LONGEST if most is None else most):
                    counts.append(joined(counts[-1], once))
                return set().union(*counts[least:])
            case Alternatives(alternatives):
                ends = (
                    itertools.accumulate(map(of, s), joined, initial=sentences)
                    for s in alternatives
                )
                return set().union(*(list(own)[-1] for own in ends))

    while (grown := {name: of(body) for name, body in rules.items()}) != known:
        known = grown
    return known


def rewritten(kind, text):
    return patched(text, dict(each_patch(kind, parse_gbnf(text))))


@pytest.mark.parametrize("kind", REWRITES)
@settings(max_examples=60, deadline=None)
@given(text=GRAMMARS)
def test_every_rule_keeps_its_sentences(kind, text):
    before, after = short_sentences(text), short_sentences(rewritten(kind, text))
    assert {name: after[name] for name in before} == before


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("left_recursion", 'root "+" [0-9] | [0-9]', '[0-9] ("+" [0-9])*'),
        ("left_recursion", '(root | "b") "a"', '"b" "a" "a"*'),
        ("optional_chain", '"a"? "a"? "a" "b"', '"a"{1,3} "b"'),
        ("optional_chain", '("a"?){5}', '"a"{0,5}'),
        ("optional_chain", '"a"{0,1500} "a"{0,1500}', '"a"{0,1500} "a"{0,1500}'),
        ("common_prefixes", '"cat" | "car" | "dog" | "ca"', '"ca" ("t" | "r" | "") | "dog"'),
        ("right_recursion", '("a" | "b")* "."', 'root-1\nroot-1 ::= "a" root-1 | "b" root-1 | "."'),
        ("repetition", '"a" root | "."', '"a"* "."'),
        ("inlining", 'w "."\nw ::= "a" | "b"', '("a" | "b") "."\nw ::= "a" | "b"'),
        ("deterministic", '([a-z]? " "?)* "end."', None),
        ("deterministic", '([^.]* "a"?)* "."', '[^.] root | "."'),
    ],
)
def test_rewrites_worked_out_on_paper(kind, before, after):
    text = rewritten(kind, f"root ::= {before}")
    if after:
        assert text == f"root ::= {after}"
    else:
        # Nothing, e, en and end have been seen.
        assert len(parse_gbnf(text)) == 4


def test_a_repetition_inside_another_takes_one_rule_for_each_count():
    text = rewritten("deterministic", 'root ::= ([a-z]{1,5} " "?){1,30} "."')
    recogniser = Recogniser(parse_gbnf(text))
    texts = ["a" * 150, "a" * 151, "a " * 30, "a " * 31, "abcdef " * 15, "abcdef " * 15 + "a"]
    assert [matches(recogniser, f"{text}.") for text in texts] == [True, False] * 3


def test_comments_names_and_other_rules_stay_as_they_were():
    text = '# Top\r\nroot ::= (\r\n  "ab" # first\r\n  | "ac" ) w # last\r\n\r\nw  ::=  "#"\r\n'
    assert rewritten("common_prefixes", text) == (
        '# Top\r\n# first\r\nroot ::= ("a" ("b" | "c")) w # last\r\n\r\nw  ::=  "#"\r\n'
    )


@given(st.text(), st.lists(st.characters(), min_size=1), st.booleans())
def test_any_text_and_class_is_spelled_so_that_it_reads_back(text, members, negated):
    body = Alternatives(
        [[Terminal(text), Characters(tuple((ord(c),) * 2 for c in members), negated)]]
    )
    assert parse_gbnf(patched('root ::= ""', {"root": {"root": body}})) == {"root": body}


@pytest.mark.parametrize(
    ("body", "sentence"), [('| " "', " "), (r'"\x20and"', " and"), ('. "!"', "é!")]
)
def test_a_rule_is_spelled_as_xgrammar_itself_reads_it(body, sentence):
    from xgrammar.testing import _is_grammar_accept_string

    text = f'root  ::= "q" w\nw ::= {body}'
    mended = patched(text, misread_rules(text, "xgrammar"))
    assert mended.startswith("root  ::=") and _is_grammar_accept_string(mended, f"q{sentence}")


@pytest.mark.parametrize(
    ("other", "length"),
    [('"a" ([b-m] | [n-z]) "."?', None), ('"a" [b-y] "."?', 1), ('"a" [b-z] "."', 2)],
)
def test_a_walk_finds_where_two_languages_part(other, length):
    one, other = (Recogniser(parse_gbnf(f"root ::= {text}")) for text in ('"a" [b-z] "."?', other))
    assert matches(one, text := random_text(one, 1)) and text == random_text(one, 1)
    assert first_difference(one, other, text) == length


def test_left_recursion_through_a_rule_that_has_its_own_is_removed():
    text = 'root ::= root "," path | path\npath ::= path "/" | path "?" root | root "#" | "p"'
    after = rewritten("left_recursion", text)
    assert len(after) < 4 * len(text) and rewritten("left_recursion", after) == after
    assert short_sentences(after) == short_sentences(text)


def test_a_rewrite_that_would_multiply_the_grammar_is_left_out():
    names = ["root", *(f"r{number}" for number in range(12))]
    body = " | ".join(f'{name} "{name}"' for name in names)
    tangle = "\n".join(f'{name} ::= {body} | "."' for name in names)
    assert rewritten("left_recursion", tangle) == tangle
    nested = "root ::= " + "(" * 9 + '"a"' + ' "b"){8,}' * 9
    assert rewritten("right_recursion", nested) == nested
