"""Findings on a schema. jsonschema, pydantic and the engines judge their patches."""

import json
from dataclasses import replace
from math import log
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field

import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.findings.keywords import ENFORCED_BY_LLGUIDANCE
from decodescope.analysis.report import session_report
from decodescope.presentation.notes import notes
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.resolving import changed
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.tokenization.vocabulary import Vocabulary
from paper import paper_set
from stand_in import says
from written import kinds, only_finding, written

VOCABULARY = Vocabulary.of(tiny.make_tokenizer(), (tiny.EOS,))


def person_schema(**config):
    class Address(BaseModel):
        model_config = ConfigDict(**config)
        city: str

    class Person(BaseModel):
        model_config = ConfigDict(**config)
        name: str
        homes: list[Address | None]
        scores: dict[str, int] = {}

    return Person.model_json_schema()


def is_valid(schema_text, output):
    return Draft202012Validator(json.loads(schema_text)).is_valid(json.loads(output))


def engine_takes(name, schema_text, output):
    matcher = PreparedEngine(name, VOCABULARY).compile(Grammar(format="json", text=schema_text))
    for token in VOCABULARY.tokenize(output.encode()):
        if not matcher.fits(token):
            return False
        matcher.advance(token)
    return matcher.is_complete()


def test_an_open_object_is_closed_as_pydantic_would_close_it():
    text = '{"name": "Al", "homes": [{"city": "Rome", "zip": 1, "land": "It", "pho'
    session = written(text, person_schema(), "length")
    finding = only_finding(session, "open_object")
    assert "`/homes/*`" in finding.evidence and "3 undeclared keys" in finding.evidence
    assert "`/` and `/$defs/Address`" in finding.advice and "Raise" not in finding.message
    assert json.loads(finding.patched) == person_schema(extra="forbid")
    assert session.piece(session.tokens["id"][finding.tokens[0] + 1]) == b"zip"
    assert json.loads(json.dumps(session_report(session)))["findings"][0]["patched"]


@pytest.mark.parametrize(
    ("text", "config", "finish", "expected"),
    [
        ('{"name": "Al", "homes": [], "scores": {"a": 1}}', {}, "eos", []),
        ('{"name": "Al", "homes": [], "age": 3}', {}, "eos", ["open_object"]),
        ('{"name": "Al", "homes": [], "age": 3}', {"extra": "allow"}, "eos", []),
        ('{"name": "Al", "homes": [], "age": 3', {"extra": "allow"}, "length", ["open_object"]),
        ('{"name": "Al", "hom', {}, "length", ["cut_off"]),
    ],
)
def test_only_keys_that_nobody_asked_for_count(text, config, finish, expected):
    assert kinds(written(text, person_schema(**config), finish)) == expected


def test_a_union_is_read_by_the_branch_that_the_output_took():
    class Cat(BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Owner(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")

    schema = Owner.model_json_schema()
    assert kinds(written('{"pet": {"kind": "cat", "lives": 9}}', schema)) == []
    assert kinds(written('{"pet": {"kind": "dog", "lives": 9}}', schema)) == ["open_object"]


def test_an_object_that_several_parts_describe_is_not_closed():
    schema = {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}
    assert kinds(written('{"a": 1, "b": 2}', schema)) == []
    finding = only_finding(written('{"a": 1, "b": 2, "c": 3}', schema), "open_object")
    assert not finding.patched and not finding.variants and "Merge" in finding.advice


def test_a_set_with_its_own_schemas_gets_the_patch_but_no_variant(stand_in, run_on):
    own = {"grammar.format": "json", "grammar.text": json.dumps(person_schema())}
    server = stand_in(lambda body: says('{"name": "Al", "homes": [], ', '"age": 3}'), "vllm")
    session = run_on(server.url, prompts=[{"text": "a"}, {"text": "b", "settings": own}])
    finding = findings(session)[0]
    assert (finding.kind, finding.requests, finding.variants) == ("open_object", [1], None)
    assert json.loads(finding.patched) == person_schema(extra="forbid")
    assert "has no setting" not in finding.advice


STEPS = {"type": "array", "items": {"type": "string", "maxLength": 20}}


def test_a_string_that_ends_at_its_limit_in_mid_sentence():
    text = '["Chop the onions and", "Fry the é and the ol", "Serve it while warm.", "Eat it"]'
    finding = only_finding(written(text, STEPS), "cut_string")
    assert "1 of the 4 strings at `/*`" in finding.evidence and "the ol`" in finding.evidence
    assert json.loads(finding.patched)["items"]["maxLength"] == 60
    assert kinds(written('["IT"]', {"items": {"maxLength": 2}})) == []


@pytest.mark.parametrize(
    ("wanted", "expected"), [({3: " tomatoes"}, ["cut_string"]), ({3: '",'}, []), ({}, [])]
)
def test_with_probes_a_string_is_cut_only_if_the_model_wanted_to_go_on(wanted, expected):
    tokens = ['["', "Chop all the", " ripe", "ned", '"]']
    assert kinds(written(tokens, STEPS, wanted=wanted)) == expected


@pytest.mark.parametrize(("masked", "expected"), [(0.3, ["cut_string"]), (0.05, [])])
def test_a_drawn_quote_cuts_a_string_if_the_words_with_no_room_were_likelier(masked, expected):
    session = written(['["', "Chop all the", " ripe", '"]'], STEPS, wanted={3: " tomatoes"})
    probes, row = session.probes, session.wide["distributions"][3]
    row["candidate_id"][0, -1], row["candidate_logprob"][0, -1] = (
        probes["wanted_id"][3],
        log(masked),
    )
    probes["wanted_id"][3], probes["logprob"][3] = -1, log(0.1)
    assert kinds(session) == expected


def test_a_key_that_the_model_wants_earlier_is_moved_there():
    names = ["age", "nation", "name"]
    schema = {"properties": {name: {"type": "integer"} for name in names}, "required": names}
    tokens = ['{"', "age", '": 1, "', "nation", '": 2, "', "name", '": 3}']
    finding = only_finding(written(tokens, schema, wanted={1: "name"}), "key_order")
    assert finding.tokens == [1] and "`name` (70.0%)" in finding.evidence
    assert json.loads(finding.patched) == schema
    output = '{"name":3,"age":1,"nation":2}'
    assert engine_takes("llguidance", finding.patched, output)
    assert not engine_takes("llguidance", json.dumps(schema), output)
    # Two keys begin so; no key does; and it is the same key in other tokens.
    for wanted in ("na", "title", "ag"):
        assert kinds(written(tokens, schema, wanted={1: wanted})) == []


def invalid(output, inner):
    schema = {"properties": {"a": {"anyOf": [inner, {"type": "null"}]}}, "required": ["a"]}
    session = written(output, schema, **{"grammar.engine": "llama.cpp"})
    session.tables["results"]["valid"] = 0
    assert engine_takes("llama.cpp", json.dumps(schema), output)
    return only_finding(session, "invalid")


@pytest.mark.parametrize(
    ("inner", "bad", "good"),
    [
        ({"type": "integer", "minimum": 0, "exclusiveMaximum": 20, "multipleOf": 5}, 7, 15),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}, "abcd", "abc"),
    ],
)
def test_an_ignored_keyword_is_restated_so_that_the_engine_follows_it(inner, bad, good):
    bad, good = (json.dumps({"a": value}) for value in (bad, good))
    finding = invalid(bad, inner)
    assert f"llama.cpp ignored `{list(inner)[-1]}` at `/a`" in finding.evidence
    assert "llguidance" in finding.variants
    assert is_valid(finding.patched, good) and not is_valid(finding.patched, bad)
    assert engine_takes("llama.cpp", finding.patched, good)
    assert not engine_takes("llama.cpp", finding.patched, bad)


def test_an_ignored_keyword_that_llguidance_refuses_can_only_go():
    inner = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    finding = invalid('{"a": [1, 1]}', inner)
    assert (
        list(finding.variants) == ["no uniqueItems"]
        and "does not change the output" in finding.advice
    )
    assert is_valid(finding.patched, '{"a": [1, 1]}')


BREAKING = {
    "pattern": ("^a$", "b"),
    **dict.fromkeys(("minimum", "multipleOf"), (2, 1)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (1, 1)),
    **{"minLength": (2, "a"), "maxLength": (1, "ab"), "maximum": (1, 2)},
    **{"minItems": (2, [1]), "maxItems": (1, [1, 2])},
}


@pytest.mark.parametrize("keyword", ENFORCED_BY_LLGUIDANCE)
def test_llguidance_does_enforce_the_keywords_that_it_is_advised_for(keyword):
    bound, value = BREAKING[keyword]
    assert engine_takes("llguidance", "{}", json.dumps(value))
    assert not engine_takes("llguidance", json.dumps({keyword: bound}), json.dumps(value))


def test_the_patch_cures_a_real_run(run, engine, tmp_path):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    grammar = {"format": "json", "text": json.dumps(schema), "max_blanks": 1}
    session = run(grammar=grammar, batch_size=8, max_tokens=40)
    finding = findings(session)[0]
    assert finding.kind == "open_object"
    cured = changed(session.spec_to_repeat(), finding.variants["closed objects"])
    report = session_report(engine.run(cured, tmp_path / "cured.h5"))
    assert [json.loads(request["text"]) for request in report["requests"]] == [{"a": 1}] * 8


def test_a_stop_string_is_blamed_only_where_one_ended_the_output():
    for finish in ("stop", "eos"):
        session = written("[1, 2", {"type": "array"}, finish)
        session.tables["results"]["valid"] = 0
        assert ("stop string" in only_finding(session, "invalid").advice) == (finish == "stop")


def test_a_large_set_is_searched_whole_or_says_that_it_was_not(monkeypatch):
    def outputs():
        session = paper_set(
            [[(b'{"a":1', 1), (b"}", 2)]] * 700 + [[(b'{"a":1,"b":2', 1), (b"}", 2)]]
        )
        session.tables["results"]["text_length"] = 99
        session.tables["probes"] = session.tables["probes"][:0]
        schema = json.dumps({"type": "object", "properties": {"a": {}}})
        spec = changed(session.info.spec, {"grammar": {"format": "json", "text": schema}})
        return replace(session, info=session.info.model_copy(update={"spec": spec}))

    assert [(each.kind, each.requests) for each in findings(outputs())] == [("open_object", [700])]
    assert not notes(outputs())
    monkeypatch.setattr("decodescope.analysis.findings.texts._MAX_TOKENS", 282)
    assert [(each.kind, each.requests) for each in findings(outputs())] == [("open_object", [700])]
    assert "71 of its 701 outputs" in notes(outputs())[0]
