"""Structural tags: how they are read, what the engines allow, and how an output is judged."""

import json

import pytest

import tiny
from decodescope.analysis.tokens.places import tag_places
from decodescope.errors import GrammarError
from decodescope.grammar.sources.reading import read_grammar
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.worker.grammars.checking import check_quickly
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.tokenization.vocabulary import Vocabulary
from matchers import takes

TOKENIZER = tiny.make_tokenizer(["<|call|>"])
TOKENIZER.add_tokens(["<added>", "</added>"])
VOCABULARY = Vocabulary.of(TOKENIZER, (tiny.EOS,))
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TAGS = {
    "type": "structural_tag",
    "structures": [
        {"begin": "<f=tide>", "schema": PORT, "end": "</f>"},
        {"begin": "<f=add>", "schema": {"type": "integer"}, "end": "</f>"},
        {"begin": "<|call|>é", "schema": {"type": "null"}, "end": ""},
        {"begin": "<added>\n", "schema": {"type": "null"}, "end": "\n</added>"},
    ],
    "triggers": ["<f=", "<|call|>", "<added>"],
}
ENGINES = pytest.mark.parametrize("engine_name", ["xgrammar", "llguidance"])


def verdicts(engine_name, document, outputs):
    """The engine's and our own."""
    text = json.dumps(document)
    grammar = Grammar(format="structural_tag", text=text, max_blanks=2)
    matcher = PreparedEngine(engine_name, VOCABULARY).compile(grammar)
    return [
        (
            takes(matcher, VOCABULARY, TOKENIZER.encode(output, add_special_tokens=False)),
            parse_structural_tags(text).judge(output.encode()).valid,
        )
        for output in outputs
    ]


@ENGINES
def test_free_text_and_then_the_schema_between_the_tags(engine_name):
    good = [
        *("", "No call <f at all €", 'So <f=tide>{"port":  "</f>"}</f> and <f=add>12</f>.'),
        *('<f=tide>{"port":"a","more":1}</f>', "a<|call|>énull b", "<added>\nnull\n</added>!"),
    ]
    bad = [
        *("<f=other>1</f>", "a <f=add>1.5</f>", "<f=add>1", "<f=add>1 more", "<f=tide>{}</f>"),
        *("<|call|>é1", "<added>\n1\n</added>", "<f=add>1</f><f="),
    ]
    assert verdicts(engine_name, TAGS, good) == [(True, True)] * len(good)
    assert verdicts(engine_name, TAGS, bad) == [(False, False)] * len(bad)
    assert verdicts(engine_name, TAGS, ['<f=tide>{"port":   "a"}</f>']) == [(False, True)]


@ENGINES
@pytest.mark.parametrize("at_least_one", [False, True])
@pytest.mark.parametrize("stop_after_first", [False, True])
def test_the_options(engine_name, at_least_one, stop_after_first):
    tags = parse_structural_tags(json.dumps(TAGS))
    document = tags._replace(
        at_least_one=at_least_one, stop_after_first=stop_after_first
    ).document()
    call = "<f=add>1</f>"
    outputs = [call, "a", f"a{call}", f" {call}", call * 2, f"{call} ", "<|call|>énull "]
    expected = [True, *[not at_least_one] * 3, *[not stop_after_first] * 3]
    assert verdicts(engine_name, document, outputs) == [(each, each) for each in expected]


@pytest.mark.parametrize("engine_name", ["outlines", "llama.cpp"])
def test_the_other_engines_refuse(engine_name):
    with pytest.raises(GrammarError, match="not Structural tag"):
        check_quickly(Grammar(format="structural_tag", text=json.dumps(TAGS), engine=engine_name))


def test_it_is_found_in_a_file_a_request_and_a_row(tmp_path):
    holders = [
        {"response_format": TAGS},
        {"structural_tag": json.dumps(TAGS)},
        {"structured_outputs": {"structural_tag": json.dumps(TAGS)}},
    ]
    for document in (TAGS, *holders):
        (path := tmp_path / "tags.json").write_text(json.dumps(document))
        grammar = read_grammar(path)
        assert (grammar["format"], json.loads(grammar["text"])) == ("structural_tag", TAGS)
    rows = (json.dumps({"prompt": "Hi"} | holder) for holder in holders)
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    own = [prompt.settings for prompt in read_prompts(path)]
    assert own == [{"grammar.format": "structural_tag", "grammar.text": grammar["text"]}] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"triggers": ["<f="]}, "must begin with exactly one trigger"),
        ({"triggers": [*TAGS["triggers"], "x"]}, "no tag begins with the trigger 'x'"),
        ({"triggers": None}, "needs a list of triggers"),
        ({"structures": []}, "needs a list of tags"),
        ({"structures": [{"begin": "a", "end": "b"}]}, "needs a schema"),
        (
            {"structures": [{"begin": "a", "schema": [], "end": ""}], "triggers": ["a"]},
            "not a JSON",
        ),
        ({"format": {"type": "sequence"}, "structures": None, "triggers": None}, "is sequence"),
        ({"excludes": ["x"]}, "sets excludes"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(GrammarError, match=message):
        check_syntax("structural_tag", json.dumps(TAGS | changes))


def test_json_paths_hold_between_the_tags():
    pieces = [b"So ", b"<f=", b"tide", b'>{"', b"port", b'":', b'"a"', b"}", b"</f>", b"."]
    tags, inside = parse_structural_tags(json.dumps(TAGS)), "/ (structure)"
    free, tag = "(free text)", "(tag)"
    places = [free, tag, tag, tag, inside, inside, "/port", inside, tag, free]
    assert tag_places(tags, pieces) == places
    assert all(tag_places(tags, pieces[:end]) == places[:end] for end in range(len(pieces)))
