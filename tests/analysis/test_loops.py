"""Outputs that ran to the limit without getting anywhere, and those that were getting somewhere."""

import json
import re
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator as Validator

from decodescope.analysis.findings import findings
from decodescope.grammar.languages import language_of
from paper import paper_set
from stand_in import says
from written import kinds, only_finding, written

PROSE = (
    "The quick brown fox jumps over the lazy dog, and then it runs into the woods to find its den"
)


def looping(text, grammar, kind, **changes):
    finding = only_finding(written(text, grammar, "length", **changes), kind)
    assert "Raise" not in finding.message
    return finding


@pytest.mark.parametrize(
    ("grammar_format", "grammar", "text", "kind", "rule", "patched"),
    [
        (
            "gbnf",
            'root ::= "*" word ws "." # a+\nword ::= [a-z*]+\nws ::= [ \\n]*',
            "*cat" + " \n" * 20,
            "whitespace_loop",
            "ws",
            'root ::= "*" word ws "." # a+\nword ::= [a-z*]+\nws ::= [ \\n]{0,20}',
        ),
        (
            "gbnf",
            'root ::= "a" ws "b"\nws ::= ([ \\t\\n] ws)?',
            "a" + "\n" * 30,
            "whitespace_loop",
            "ws",
            'root ::= "a" ws "b"\nws ::= [ \\t\\n]{0,20}',
        ),
        (
            "gbnf",
            'root ::= "x=" number ";"\nnumber ::= digit+\ndigit ::= [0-9]',
            "x=314159265358979323846264338327",
            "digit_loop",
            "number",
            'root ::= "x=" number ";"\nnumber ::= digit{1,16}\ndigit ::= [0-9]',
        ),
        (
            "gbnf",
            'root ::= item+\nitem ::= "- " [a-z]+ "\\n"',
            "- milk\n- strawberries\n" + "- eggs\n" * 9 + "- e",
            "repetition_loop",
            "root",
            'root ::= item{1,5}\nitem ::= "- " [a-z]+ "\\n"',
        ),
        (
            "lark",
            'start: "a" BLANKS "b"\nBLANKS: /[ \\n]+/',
            "a" + "\n" * 30,
            "whitespace_loop",
            "BLANKS",
            'start: "a" BLANKS "b"\nBLANKS: /[ \\n]{1,20}/',
        ),
        ("regex", r"\+\d+", "+" + "7" * 60, "digit_loop", None, r"\+\d{1,16}"),
    ],
)
def test_the_repetition_that_allowed_it_is_named_and_bounded(
    grammar_format, grammar, text, kind, rule, patched
):
    finding = looping(text, (grammar_format, grammar), kind)
    assert (f"The rule `{rule}`" if rule else "The regex") in finding.evidence
    assert finding.patched == patched
    assert language_of(grammar_format, patched).judge(text, has_ended=False).valid is False


def test_a_rule_is_named_even_where_no_one_bound_would_help():
    grammar = 'root ::= "a" blanks* "b"\nblanks ::= " "+'
    finding = looping("a" + " " * 30, ("gbnf", grammar), "whitespace_loop")
    assert "The rule `blanks`" in finding.evidence and not finding.patched


SCHEMA = {
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "count": {"type": "integer", "minimum": 0},
        "price": {"type": "number", "minimum": 0, "maximum": 10},
    }
}


@pytest.mark.parametrize(
    ("text", "kind", "path", "added"),
    [
        ('{"note": "It is ' + "very " * 20, "repetition_loop", "/note", '"maxLength": 40'),
        ('{"note": "Hello' + " " * 120, "whitespace_loop", "/note", '"maxLength": 40'),
        ('{"tags": ["a", ' + '"soup", ' * 9 + '"so', "repetition_loop", "/tags", '"maxItems": 3'),
        ('{"count": 1' + "0" * 30, "digit_loop", "/count", '"maximum": 999999999999999'),
        ('{"price": 3.' + "3" * 30, "digit_loop", "/price", '"multipleOf": 0.001'),
    ],
)
def test_in_json_the_value_that_allowed_it_is_named_and_bounded(text, kind, path, added):
    finding = looping(text, SCHEMA, kind)
    assert f"at `{path}`" in finding.evidence and f"`{added}`" in finding.advice
    assert finding.patched.replace(f", {added}", "") == json.dumps(SCHEMA)


def test_a_bound_is_not_tried_on_outlines():
    session = written('{"count": 1' + "0" * 30, SCHEMA, "length", **{"grammar.engine": "outlines"})
    session = replace(session, info=session.info.model_copy(update={"grammar_engine": "outlines"}))
    (variant,) = only_finding(session, "digit_loop").variants.values()
    assert variant["grammar.engine"] == "llguidance"


def test_whitespace_between_json_tokens_is_the_settings_doing():
    text = '{"tags": ["a",' + "\n" * 18
    finding = looping(text, SCHEMA, "whitespace_loop", **{"grammar.max_blanks": 500})
    assert "`/tags`" in finding.evidence and [*finding.variants.values()] == [
        {"grammar.max_blanks": 20}
    ]
    assert kinds(written(text, SCHEMA, "length")) == ["cut_off"]


def test_free_text_that_repeats_itself_even_in_a_numbered_list():
    text = "Steps:\n" + "".join(f"{number}. Stir the soup well.\n" for number in range(7, 12))
    finding = looping(text, None, "repetition_loop")
    assert re.search(r"Stir·the·soup·well.*` 5 times", finding.evidence)
    assert [*finding.variants.values()] == [{"sampling.repetition_penalty": 1.2}]
    penalised = looping(text, None, "repetition_loop", **{"sampling.repetition_penalty": 1.3})
    assert not penalised.variants


@pytest.mark.parametrize(
    ("text", "grammar"),
    [
        (PROSE, None),
        ("a b", None),
        (f"{PROSE}. {PROSE}", None),
        (", ".join(map(str, range(100))), None),
        ("no " * 30 + PROSE, None),
        ("7" * 30, ("regex", "[0-9]{40}")),
        (json.dumps([{"id": number} for number in range(30)])[:-1], {"type": "array"}),
        ("[" + '"soup", ' * 9, {"type": "array", "maxItems": 12}),
    ],
)
def test_more_tokens_are_advised_for_an_output_that_was_getting_somewhere(text, grammar):
    assert "Raise the limit" in only_finding(written(text, grammar, "length"), "cut_off").advice


def test_a_grammar_is_blamed_only_from_where_it_holds():
    after, thought = {"grammar.after": "</think>"}, "<think>{x}</think>"
    finding = looping(thought + '{"count": 1' + "0" * 30, SCHEMA, "digit_loop", **after)
    assert "`/count`" in finding.evidence
    unstarted = findings(written("<think>" + "0" * 30, SCHEMA, "length", **after))
    assert [one.patched for one in unstarted if one.kind == "digit_loop"] == [None]


def test_an_output_that_ended_is_no_loop():
    assert kinds(written("ha " * 40)) == []


@pytest.mark.parametrize(
    ("text", "said"), [("99", "before the grammar was complete"), ("991", "grammar is complete")]
)
def test_a_cut_off_output_may_have_completed_its_grammar(text, said):
    assert said in only_finding(written(text, ("regex", "[0-9]{3}"), "length"), "cut_off").evidence


def test_a_servers_loops_are_found_from_its_text(stand_in, run_on):
    server = stand_in(lambda body: says('{"count": 1,', "\n\t" * 60, finish="length"), "vllm")
    session = run_on(server.url, grammar={"format": "json", "text": json.dumps(SCHEMA)})
    finding = only_finding(session, "whitespace_loop")
    assert "120 characters" in finding.evidence and "disable_any_whitespace" in finding.advice
    grammar = 'root ::= "{\\"count\\": 1," ws "}"\nws ::= [\\n\\t]*'
    finding = findings(run_on(server.url, grammar={"format": "gbnf", "text": grammar}))[0]
    assert finding.patched.endswith("{0,20}") and "has no setting" not in finding.advice


def test_a_loop_is_found_in_any_request_of_a_large_set():
    looping = [(b" ", time_ms) for time_ms in range(2, 14)]
    session = paper_set([[1, 2]] * 700 + [[1, *looping]] * 600)
    session.tables["results"]["finish_reason"] = "length"
    (loops,) = (finding for finding in findings(session) if finding.kind == "whitespace_loop")
    assert loops.requests == list(range(700, 1300))


DATES = '{"tags": [' + "".join(f'"2024-05-{day:02}", ' for day in range(3, 20))
RAMBLING = '{"note": "' + " ".join(f"word{number}" for number in range(100))


@pytest.mark.parametrize(
    ("text", "said", "bound"),
    [
        (DATES, "array at `/tags`, which has no `maxItems`. Its 17 items", '"maxItems": 5'),
        (RAMBLING, "string at `/note`, which has no `maxLength`", '"maxLength": 200'),
    ],
)
def test_a_value_that_goes_on_without_repeating_is_named_and_bounded(text, said, bound):
    finding = only_finding(written(text, SCHEMA, "length"), "unbounded_value")
    assert said in finding.evidence and bound in finding.patched
    assert [*finding.variants.values()][1].keys() == {"max_tokens"}
    whole = json.loads(text + ('"x"]}' if text == DATES else '"}'))
    assert Validator(SCHEMA).is_valid(whole)
    assert not Validator(json.loads(finding.patched)).is_valid(whole)


@pytest.mark.parametrize("bound", [{"maxItems": 30}, {"minItems": 15}])
def test_an_array_whose_size_was_chosen_only_needs_more_tokens(bound):
    schema = {"properties": {"tags": {"type": "array"} | bound}}
    assert kinds(written(DATES, schema, "length")) == ["cut_off"]


def test_an_empty_object_is_a_fault_only_if_the_model_wanted_to_begin_otherwise():
    grammar = "gbnf", 'root ::= "{" [a-z]* "}"'
    finding = only_finding(written("{}", grammar, wanted={0: "Here"}), "empty_json")
    assert "begin with `Here`" in finding.evidence
    assert kinds(written("{}", grammar, wanted={1: "!"})) == []
    assert kinds(written("{a}", grammar, wanted={0: "Here"})) == []
