"""A grammar means the same on every engine."""

import json
from types import SimpleNamespace

import pytest
import torch

import tiny
from decodescope.errors import GrammarError
from decodescope.grammar.engines import GRAMMAR_ENGINES
from decodescope.grammar.sources.reading import read_grammar
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.grammars.checking import check_has_sentences
from decodescope.worker.grammars.cursor import Cursor
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.requests.position import Position
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.tokenization.vocabulary import Vocabulary
from decodescope_assets import EXAMPLES

TOKENIZER = tiny.make_tokenizer()
VOCABULARY = Vocabulary.of(TOKENIZER, (tiny.EOS,))


def start(grammar_format, text, engine_name="auto"):
    grammar = Grammar(format=grammar_format, text=text, engine=engine_name)
    if grammar_format not in GRAMMAR_ENGINES[grammar.chosen_engine].formats:
        pytest.skip("the engine does not take this format")
    check_syntax(grammar.format, grammar.text)
    check_has_sentences(grammar)
    return PreparedEngine(grammar.chosen_engine, VOCABULARY).compile(grammar)


def place_at(matcher):
    cursor = Cursor(matcher, VOCABULARY, can_roll_back=True)
    return Position(SimpleNamespace(cursor=cursor, token_ids=[], spec=RunSpec()))


def allowed(matcher):
    masks = Masks(None, VOCABULARY, 1, torch.device("cpu"))
    masks.compute([place_at(matcher)])
    return set(masks.apply(torch.zeros(1, len(VOCABULARY))).allowed[0].nonzero().flatten().tolist())


def accepts(matcher, text):
    for token in [*TOKENIZER.encode(text, add_special_tokens=False), tiny.EOS]:
        if token not in allowed(matcher):
            return False
        if token != tiny.EOS:
            matcher.advance(token)
    return True


@pytest.mark.parametrize(
    ("grammar_format", "text", "good", "bad"),
    [
        ("json", '{"type": "integer"}', ["17"], ["", "1.5"]),
        ("json", '{"type": "object", "required": ["a"], "properties": {"a": {"type": "null"}}}',
         ['{"a":null}', '{"a": null}'], ["{}", '{"a":' + " " * 21 + "null}"]),
        ("regex", "[^ ]+", ["a", "€"], ["", "a b"]),
        ("regex", "a.b", ["a-b"], ["a\nb"]),
        ("lark", 'start: "a" item*\nitem: "," /[0-9]/', ["a", "a,1,2"], ["a,", ""]),
        ("gbnf", 'root ::= "a" ws "b"\nws ::= | " "', ["ab", "a b"], ["a  b"]),
        ("gbnf", 'root ::= "\\x41B" [\\u20ac\\]-] . # note\r\n', ["AB€\n", "AB-é"], ["AB]"]),
        ("gbnf", 'root ::= a-b A_B\na-b ::= "1"{2,3}\nA_B ::= "2"', ["112"], ["12", "11112"]),
        ("gbnf", 'root ::= "ok" | "a" trap\ntrap ::= "a" trap', ["ok"], ["a"]),
    ],
)  # fmt: skip
def test_language(engine_name, grammar_format, text, good, bad):
    accepted = [
        sample for sample in good + bad if accepts(start(grammar_format, text, engine_name), sample)
    ]
    assert accepted == good


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [('root ::= root "+" "1" | "1"', "1+1", "1+"), ('root ::= ("x"?)*', "xxx", "y")],
)
def test_left_recursion_works_or_is_refused_plainly(engine_name, text, good, bad):
    if engine_name == "llama.cpp" and "::= root" in text:
        with pytest.raises(GrammarError, match="cannot take left recursion"):
            start("gbnf", text, engine_name)
    else:
        assert accepts(start("gbnf", text, engine_name), good)
        assert not accepts(start("gbnf", text, engine_name), bad)


@pytest.mark.parametrize("engine_name", ["llguidance", "xgrammar"])
def test_the_built_in_engines_keep_bounds_and_undeclared_properties(engine_name):
    bounded = '{"type": "integer", "minimum": 5, "maximum": 20}'
    assert [accepts(start("json", bounded, engine_name), text) for text in ("17", "4")] == [
        True,
        False,
    ]
    schema = '{"type": "object", "properties": {"a": {"type": "null"}}}'
    assert accepts(start("json", schema, engine_name), '{"a":null,"b":1}')
    with pytest.raises(GrammarError, match="refused"):
        start("json", bounded.replace("20", "1"), engine_name)


def test_checking_tokens_agrees_with_the_mask_and_changes_nothing(engine_name):
    schema = '{"type": "object", "required": ["cat"], "properties": {"cat": {"type": "string"}}}'
    matcher, every_token = start("json", schema, engine_name), list(range(len(VOCABULARY)))
    masks = Masks(None, VOCABULARY, 1, torch.device("cpu"))
    for token in [*TOKENIZER.encode('{"cat": "ok€"}', add_special_tokens=False), None]:
        answers = masks.allows(place_at(matcher), every_token)
        assert {token for token in every_token if answers[token]} == allowed(matcher)
        if token:
            matcher.advance(token)
    assert answers[tiny.EOS]


def test_rollback_restores_the_mask(engine_name):
    matcher = start("json", '{"type": "string"}', engine_name)
    before = allowed(matcher)
    matcher.advance(TOKENIZER.convert_tokens_to_ids('"'))
    if engine_name == "llama.cpp":
        with pytest.raises(NotImplementedError):
            matcher.rollback(1)
    else:
        matcher.rollback(1)
        assert allowed(matcher) == before


@pytest.mark.parametrize("max_blanks", [1, 3, 20])
def test_whitespace_is_bounded_and_on_llama_cpp_follows_its_own_rule(engine_name, max_blanks):
    schema = '{"type": "array", "items": {"type": "string", "maxLength": 9}}'
    grammar = Grammar(format="json", text=schema, max_blanks=max_blanks)
    compiled = PreparedEngine(engine_name, VOCABULARY).compile(grammar)

    def takes(blanks):
        return accepts(compiled.fork(), f'["a",{blanks}"b"]')

    if engine_name != "llama.cpp":
        assert takes(" " * max_blanks) and not takes(" " * (max_blanks + 1))
        return
    longest = {1: "\n", 3: "\n\n ", 20: "\n\n" + " " * 20}[max_blanks]
    assert takes(" ") and takes(longest)
    assert not any(map(takes, [longest + " ", "  ", "\n\n\n"]))
    assert not accepts(compiled.fork(), '["a\nb"]')


def test_gbnf_is_not_lexed_greedily_by_default():
    assert accepts(start("gbnf", 'root ::= w "s"\nw ::= [a-z]+'), "cats")


@pytest.mark.parametrize(
    ("grammar_format", "text"), [("regex", "[^ ]+"), ("gbnf", "root ::= [^ ]+")]
)
def test_special_tokens_are_never_text_and_eos_waits(engine_name, grammar_format, text):
    matcher, specials = start(grammar_format, text, engine_name), set(range(len(tiny.SPECIALS)))
    assert not allowed(matcher) & specials
    matcher.advance(TOKENIZER.convert_tokens_to_ids("a"))
    assert allowed(matcher) & specials == {tiny.EOS}


def test_a_branch_that_cannot_end_is_never_entered(engine_name):
    matcher = start("gbnf", 'root ::= "b" | "a" trap\ntrap ::= "a" trap', engine_name)
    assert allowed(matcher) == {TOKENIZER.convert_tokens_to_ids("b")}


ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("grammar_format", "text", "message"),
    [
        ("gbnf", "root ::= root", "no sentences"),
        ("gbnf", 'root ::= "a" root', "no sentences"),
        ("lark", 'start: "a" rest\nrest: "b" rest', "no sentences"),
        ("json", json.dumps(ENDLESS), "no sentences"),
        ("json", "false", "refused"),
        ("json", '{\n"type": }', "line 2"),
        ("json", "[]", "not a JSON Schema"),
        ("gbnf", 'root ::= a\na ::= ("x"', "line 2: a bracket is not closed"),
        ("gbnf", "root ::= missing", "missing is not defined"),
        ("gbnf", 'start ::= "a"', "no root rule"),
        ("gbnf", "root ::= " + "(" * 5000, "nested over the limit of 120 levels"),
        ("gbnf", " \n", "empty"),
        ("lark", "start: (", "refused"),
        ("regex", "(a", "refused"),
    ],
    ids=lambda value: value[:24],
)
def test_refusal_names_the_cause(engine_name, grammar_format, text, message):
    with pytest.raises(GrammarError, match=message) as refusal:
        start(grammar_format, text, engine_name)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("any_json.gbnf", '{"a": [1.5e3, "\\n", {}]}'),
        ("date.regex", "1969-07-20"),
        ("query.lark", "SELECT id, total FROM orders WHERE total > 100;"),
        ("shopping_list.gbnf", "- 200 g of flour\n" * 3),
        ("recipe.json", json.dumps({"name": "Tea", "cuisine": "Indian", "minutes": 5,
         "ingredients": ["a", "b", "c"], "steps": ["a", "b"], "vegetarian": True})),
    ],
)  # fmt: skip
def test_examples(engine_name, name, text):
    grammar = read_grammar(EXAMPLES / name)
    assert accepts(start(grammar["format"], grammar["text"], engine_name), text)
    assert not accepts(start(grammar["format"], grammar["text"], engine_name), text[:-1])


def test_a_fork_goes_on_by_itself(engine_name):
    original = start("json", '{"enum": [12, 13]}', engine_name)
    original.advance(TOKENIZER.convert_tokens_to_ids("1"))
    assert accepts(original.fork(), "2")
    assert accepts(original, "3")


@pytest.mark.parametrize("text", ['root ::= "a"{0,2001}', 'root ::= "a"{2001}'])
def test_llama_cpp_names_its_limit_on_repetitions(text):
    pytest.importorskip("llama_cpp")
    with pytest.raises(GrammarError, match="repetition"):
        start("gbnf", text, "llama.cpp")


def test_a_lark_rule_with_a_stop_is_refused_and_one_with_a_suffix_runs():
    rules = 'start: word "b" | "[stop=" # stop="."\nword[{}]: /[a-z]{{1,5}}/'
    with pytest.raises(GrammarError, match="Use suffix="):
        start("lark", rules.format('stop="."'))
    assert accepts(start("lark", rules.format('suffix="."')), "xy.b")
    assert accepts(start("lark", rules.format('stop=""')), "xyzxyb")


def test_outlines_forks_after_a_rollback_without_serialising_its_index(monkeypatch):
    guide = pytest.importorskip("outlines_core").Guide
    monkeypatch.setattr(guide, "__reduce__", None)
    matcher = start("regex", "123", "outlines")
    one, two, three = TOKENIZER.convert_tokens_to_ids(list("123"))
    matcher.advance(one)
    matcher.advance(two)
    matcher.rollback(1)
    matcher.rollback(0)
    twin = matcher.fork()
    matcher.advance(two)
    assert (allowed(twin), allowed(matcher)) == ({two}, {three})
    twin.rollback(1)
    assert allowed(twin) == {one}
