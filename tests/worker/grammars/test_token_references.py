"""References to tokens in GBNF and Lark, and text that spells a token."""

import pytest

import tiny
from decodescope.errors import GrammarError
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.rules import Repeat, Token
from decodescope.grammar.languages import language_of
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.tokenization.vocabulary import Vocabulary
from matchers import masked_in, takes

TOKENIZER = tiny.make_tokenizer(["<think>", "</think>"])
VOCABULARY = Vocabulary.of(TOKENIZER, (tiny.EOS,))
CAT, OK, _ = TOKENIZER.convert_tokens_to_ids(["cat", "ok", "</think>"])
ENGINES = pytest.mark.parametrize("engine_name", ["xgrammar", "llama.cpp"])


def start(engine_name, text):
    check_syntax("gbnf", text)
    return PreparedEngine(engine_name, VOCABULARY).compile(Grammar(format="gbnf", text=text))


def ids(*texts):
    return [token for text in texts for token in TOKENIZER.encode(text, add_special_tokens=False)]


def test_they_are_read_apart_from_strings_and_comments():
    (items,) = parse_gbnf("root ::= <think> !<[42]>* <#(> # <a>\n")["root"].alternatives
    assert items == [Token("<think>"), Repeat(Token("!<[42]>"), 0, None), Token("<#(>")]
    assert (items[1].item.id, items[1].item.negated, items[0].id) == (42, True, None)


@ENGINES
def test_an_id_is_that_token_and_not_its_text(engine_name):
    matcher = start(engine_name, f'root ::= <[{CAT}]> "!"')
    assert masked_in(matcher, VOCABULARY) == {CAT}
    assert takes(matcher, VOCABULARY, ids("cat", "!"))


@ENGINES
def test_a_negated_token_is_any_one_other(engine_name):
    matcher = start(engine_name, f"root ::= !<[{CAT}]>")
    assert takes(matcher, VOCABULARY, [OK])
    assert not takes(matcher, VOCABULARY, [CAT])
    assert not takes(matcher, VOCABULARY, ids("o", "k"))


@ENGINES
def test_a_thinking_block_of_special_tokens(engine_name):
    matcher = start(engine_name, "root ::= <think> !</think>* </think> [0-9]")
    assert takes(matcher, VOCABULARY, ids("<think>", "a cat", "</think>", "7"))
    assert not takes(matcher, VOCABULARY, ids("<think>", "a", "</think>", "x"))
    assert not takes(matcher, VOCABULARY, ids("<", "think>", "</think>", "7"))
    assert not takes(matcher, VOCABULARY, ids("<think>", "<|user|>", "</think>", "7"))


@pytest.mark.parametrize(
    ("engine_name", "text", "message"),
    [
        ("llguidance", "root ::= <think>", "llguidance refused.*no token references"),
        ("xgrammar", "root ::= <nothing>", "<nothing>, and this model has no such token"),
        ("llama.cpp", "root ::= <[9999]>", "has no such token"),
        ("llama.cpp", 'root ::= "a" </s>', "ends the output"),
        ("xgrammar", "root ::= <[x]>", "line 1: a token should look like"),
        ("xgrammar", 'root ::= !"a"', "only a token can be negated"),
    ],
)
def test_refusals(engine_name, text, message):
    with pytest.raises(GrammarError, match=message):
        start(engine_name, text)


def test_a_servers_text_is_not_judged_by_them():
    assert language_of("gbnf", "root ::= !<[42]>") is None


def test_lark_names_a_special_token():
    grammar = Grammar(format="lark", text='start: /.{1,9}/ <|user|> "b"')
    matcher = PreparedEngine("llguidance", VOCABULARY).compile(grammar)
    assert takes(matcher, VOCABULARY, ids("a", "<|user|>", "b"))
    assert not takes(matcher, VOCABULARY, ids("a", "<|assistant|>", "b"))


def test_a_special_token_that_lark_names_can_be_drafted(run):
    text = "a<|user|>b<|user|>c"
    session = run(
        prompt=text,
        grammar={"format": "lark", "text": 'start: "a" <|user|> "b" <|user|> "c"'},
        speculation={"draft": "ngram", "suffix_threshold": 1},
    )
    assert session.output_ids(0).tolist() == [*tiny.ids(text), tiny.EOS]


@pytest.mark.parametrize(
    ("kind", "text", "output"),
    [
        ("regex", "<think>[a-z]{1,3}</think>ok", "<think>a</think>ok"),
        ("regex", r"\x3cthink>[a-z]<\/think>", "<think>a</think>"),
        ("json", '{"const": "<think>"}', '"<think>"'),
        ("gbnf", 'root ::= "<think>" [a-z]', "<think>a"),
        ("lark", 'start: "<think>" /[a-z]/ "</think>"', "<think>a</think>"),
        ("lark", 'start: <think> /[a-z]/ </think> // not "<think>"', "<think>a</think>"),
        ("lark", 'start: </think> /[a-z]/ "<think>"', "</think>a<think>"),
    ],
)
def test_llguidance_takes_an_added_token_by_its_text_or_its_name(kind, text, output):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    vocabulary = Vocabulary.of(tokenizer, (tiny.EOS,))
    engine, grammar = PreparedEngine("llguidance", vocabulary), Grammar(format=kind, text=text)
    assert engine.set_up(grammar) == ("//" not in text)
    tokens = tokenizer.encode(output, add_special_tokens=False)
    assert takes(engine.compile(grammar), vocabulary, tokens)
