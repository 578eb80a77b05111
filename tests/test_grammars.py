"""A grammar means the same on every engine."""

import json
from types import SimpleNamespace

import pytest
import torch

import tiny
from decodescope.errors import GrammarError
from decodescope.inputs import read_grammar
from decodescope.spec import Grammar
from decodescope.worker.grammars.engines import ENGINES
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.grammars.schema import judge_output
from decodescope.worker.grammars.sentences import check_has_sentences
from decodescope.worker.grammars.syntax import check_syntax
from decodescope.worker.vocabulary import Vocabulary
from decodescope_assets import EXAMPLES

TOKENIZER = tiny.make_tokenizer()
VOCABULARY = Vocabulary.of(TOKENIZER, (tiny.EOS,))
every_engine = pytest.mark.parametrize("engine_name", ENGINES)


def start(grammar_format, text, engine_name="auto"):
    grammar = Grammar(format=grammar_format, text=text, engine=engine_name)
    check_syntax(grammar)
    check_has_sentences(grammar)
    return ENGINES[grammar.chosen_engine](VOCABULARY).compile(grammar)


def allowed(matcher):
    masks = Masks(matcher, VOCABULARY, 1, torch.device("cpu"))
    masks.compute([SimpleNamespace(matcher=matcher)])
    return set(masks.bias(1, len(VOCABULARY))[0].eq(0).nonzero().flatten().tolist())


def accepts(matcher, text):
    for token in [*TOKENIZER.encode(text, add_special_tokens=False), tiny.EOS]:
        if token not in allowed(matcher):
            return False
        matcher.advance(token)
    return True


@every_engine
@pytest.mark.parametrize(
    ("grammar_format", "text", "good", "bad"),
    [
        ("json", '{"type": "integer", "minimum": 5, "maximum": 20}', ["17"], ["4", "", "1.5"]),
        ("json", '{"type": "object", "required": ["a"], "properties": {"a": {"type": "null"}}}',
         ['{"a": null}', '{"a":null,"b":1}'], ["{}", '{"a":' + " " * 21 + "null}"]),
        ("regex", "[^ ]+", ["a", "€"], ["", "a b"]),
        ("regex", "a.b", ["a-b"], ["a\nb"]),
        ("lark", 'start: "a" item*\nitem: "," /[0-9]/', ["a", "a,1,2"], ["a,", ""]),
        ("gbnf", 'root ::= "a" ws "b"\nws ::= | " "', ["ab", "a b"], ["a  b"]),
        ("gbnf", 'root ::= root "+" "1" | "1"', ["1", "1+1"], ["1+"]),
        ("gbnf", 'root ::= ("x"?)*', ["", "xxx"], ["y"]),
        ("gbnf", 'root ::= "\\x41B" [\\u20ac\\]-] . # note\r\n', ["AB€\n", "AB-é"], ["AB]"]),
        ("gbnf", 'root ::= a-b A_B\na-b ::= "1"{2,3}\nA_B ::= "2"', ["112"], ["12", "11112"]),
        ("gbnf", 'root ::= "ok" | "a" trap\ntrap ::= "a" trap', ["ok"], ["a"]),
    ],
)  # fmt: skip
def test_language(engine_name, grammar_format, text, good, bad):
    accepted = [it for it in good + bad if accepts(start(grammar_format, text, engine_name), it)]
    assert accepted == good


def test_gbnf_is_not_lexed_greedily_by_default():
    assert accepts(start("gbnf", 'root ::= w "s"\nw ::= [a-z]+'), "cats")


@every_engine
@pytest.mark.parametrize(
    ("grammar_format", "text"), [("regex", "[^ ]+"), ("gbnf", "root ::= [^ ]+")]
)
def test_special_tokens_are_never_text_and_eos_waits(engine_name, grammar_format, text):
    matcher, specials = start(grammar_format, text, engine_name), set(range(len(tiny.SPECIALS)))
    assert not allowed(matcher) & specials
    matcher.advance(TOKENIZER.convert_tokens_to_ids("a"))
    assert allowed(matcher) & specials == {tiny.EOS}


@every_engine
def test_a_branch_that_cannot_end_is_never_entered(engine_name):
    matcher = start("gbnf", 'root ::= "b" | "a" trap\ntrap ::= "a" trap', engine_name)
    assert allowed(matcher) == {TOKENIZER.convert_tokens_to_ids("b")}


ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}


@every_engine
@pytest.mark.parametrize(
    ("grammar_format", "text", "message"),
    [
        ("gbnf", "root ::= root", "no sentences"),
        ("gbnf", 'root ::= "a" root', "no sentences"),
        ("lark", 'start: "a" rest\nrest: "b" rest', "no sentences"),
        ("json", json.dumps(ENDLESS), "no sentences"),
        ("json", "false", "refused"),
        ("json", '{"type": "integer", "minimum": 5, "maximum": 1}', "refused"),
        ("json", '{\n"type": }', "line 2"),
        ("json", "[]", "must be a JSON object"),
        ("gbnf", 'root ::= a\na ::= ("x"', "line 2: a bracket is not closed"),
        ("gbnf", "root ::= missing", "missing is not defined"),
        ("gbnf", 'start ::= "a"', "no root rule"),
        ("gbnf", "root ::= " + "(" * 5000, "nested too deeply"),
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


@every_engine
@pytest.mark.parametrize(
    ("name", "text"),
    [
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


def test_jsonschema_judges_what_an_engine_may_ignore():
    schema = '{"type": "array", "uniqueItems": true}'
    assert judge_output(schema, b"[1, 2]").valid is True
    assert judge_output(schema, b"[1, 1]").valid is False
    assert judge_output(schema, b"[1,").valid is False


@every_engine
def test_a_fork_goes_on_by_itself(engine_name):
    original = start("regex", "ab|cd", engine_name)
    assert accepts(original.fork(), "ab")
    assert accepts(original, "cd")
