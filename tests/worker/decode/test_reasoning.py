"""Runs whose grammar starts after the model's reasoning."""

import json
from itertools import pairwise

import pytest

import decodescope
import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.distortion import distortion
from decodescope.analysis.tokens.places import token_places
from decodescope.analysis.tokens.strategy import strategy_report
from decodescope.errors import DecodescopeError
from decodescope.session.records import GrammarCheck
from decodescope.spec.resolving import changed
from decodescope_app.gui.form.fields import Fields, declared_in
from stand_in import says

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [7]}},
    "required": ["n"],
    "additionalProperties": False,
}
GRAMMAR = {"format": "json", "text": json.dumps(SCHEMA), "max_blanks": 1}
THOUGHT = "<think>xyz</think>"
GREEDY = {"sampling": {"temperature": 0}, "raw": True, "max_tokens": 30}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """After a question mark it thinks, and then wants to write a word."""
    tokenizer = tiny.make_tokenizer(["<think>", "</think>"])
    chain = tokenizer.encode(f"?{THOUGHT}W", add_special_tokens=False)
    model = tiny.make_chain(dict(pairwise(chain)), len(tokenizer))
    return tiny.save(tmp_path_factory.mktemp("thinker"), model, tokenizer)


@pytest.fixture
def think(run, thinker):
    return lambda prompt="?", more=None, **grammar: run(
        model=thinker, prompt=prompt, grammar=GRAMMAR | grammar, **GREEDY | (more or {})
    )


def kinds(session):
    return {finding.kind: finding for finding in findings(session)}


@pytest.mark.parametrize("strategy", ["mask-first", "sample-first", "truncate-first"])
def test_it_thinks_freely_and_then_answers_by_the_schema(think, engine_name, strategy):
    more = {"batch_size": 2, "sampling": {"temperature": 0.2, "top_k": 3}}
    session = think(more=more, after="</think>", engine=engine_name, strategy=strategy)
    for request in request_reports(session):
        assert json.loads(request.text.removeprefix(THOUGHT)) == {"n": 7}
        assert (request.valid, request.flags) == (True, [])
    rows, places = session.tokens_by_request[0], token_places(session)
    assert [places[row] for row in rows[:6]] == ["(reasoning)"] * 5 + ["/"]
    assert "/n" in places
    assert (session.tokens["check"][rows] == GrammarCheck.FREE).tolist()[:6] == [True] * 5 + [False]
    bits = distortion(session).bits[rows]
    assert bits[:5] == pytest.approx(0, abs=1e-5)
    assert bits[5] > 1
    if report := strategy_report(session):
        assert report.miss_rate == report.misses / (len(session.tokens) - 10)


@pytest.mark.parametrize("after", ["yz</think>", "z</think>W"])
def test_drafts_change_nothing(think, thinker, engine_name, after):
    drafting = {"speculation": {"draft": thinker, "max_draft_len": 7}}
    plain, drafted = (think(more=more, after=after, engine=engine_name) for more in ({}, drafting))
    assert drafted.tables["rounds"]["accepted"].max() > 3
    assert drafted.tokens["id"].tolist() == plain.tokens["id"].tolist()
    assert drafted.tokens["check"].tolist() == plain.tokens["check"].tolist()
    assert request_reports(drafted)[0].valid


def test_paths_go_on_from_a_token_that_the_text_ends_in(run, tmp_path):
    first, opening = tiny.ids('?{"')
    model = tiny.save(tmp_path / "model", tiny.make_chain({first: opening}))
    grammar = {"format": "json", "text": '{"const": "a"}', "after": "{"}
    session = run(model=model, prompt="?", grammar=grammar, **GREEDY)
    (request,) = request_reports(session)
    assert (request.token_ids[0], request.text, request.valid) == (opening, '{"a"', True)
    assert token_places(session) == ["(reasoning)", "/", "/", "/ (structure)"]
    assert token_places(session, slice(2, None)) == ["/", "/ (structure)"]


@pytest.mark.parametrize(
    ("prompt", "evidence"), [("Q\n<think>", "leaves `<think>` open"), ("?", "top token was")]
)
def test_a_grammar_that_takes_the_place_of_thinking_is_found_and_cured(
    think, engine, tmp_path, prompt, evidence
):
    session = think(prompt)
    finding = kinds(session)["grammar_in_thinking"]
    assert evidence in finding.evidence
    (variant,) = finding.variants.values()
    cured = engine.run(changed(session.info.spec, variant), tmp_path / "cured.h5")
    (request,) = request_reports(cured)
    assert ("xyz</think>" in request.text, request.valid) == (True, True)
    assert not kinds(cured).keys() & {"grammar_in_thinking", "grammar_not_started"}


@pytest.mark.parametrize(
    "prompt", ["Q", "<think>x</think>", "Use <think> tags", "Q\n<think>\n<|assistant|>"]
)
def test_a_closed_or_mentioned_block_is_no_finding(think, prompt):
    assert "grammar_in_thinking" not in kinds(think(prompt))


def test_a_grammar_with_rules_for_the_thinking_is_no_finding(think):
    rules = {"format": "gbnf", "text": 'root ::= !</think>* </think> "W"', "max_blanks": 20}
    session = think("<think>", **rules)
    assert request_reports(session)[0].text == "xyz</think>W"
    assert "grammar_in_thinking" not in kinds(session)


def test_a_text_that_never_comes_is_told_and_nothing_is_judged(think):
    session = think(after="</thought>")
    assert request_reports(session)[0].valid is None
    assert "ended before `</thought>`" in kinds(session)["grammar_not_started"].evidence
    finding = kinds(think(THOUGHT, after="</think>"))["grammar_not_started"]
    assert list(finding.variants.values()) == [{"grammar.after": ""}]


@pytest.mark.parametrize(("limit", "valid"), [(2, None), (3, True), (4, True)])
def test_a_grammar_can_be_complete_at_the_limit(run, stand_in, run_on, limit, valid):
    grammar = {"format": "regex", "text": "[0-9]{3}"}
    server = stand_in(lambda body: says(*"991"[:limit], finish="length"), "vllm")
    for session in (run(grammar=grammar, max_tokens=limit), run_on(server.url, grammar=grammar)):
        assert decodescope.report(session)["requests"][0]["valid"] is valid
        told = " ".join(finding.evidence for finding in findings(session))
        assert ("before the grammar was complete" in told) == (not valid)


def test_a_server_refuses_it(stand_in, run_on):
    server = stand_in(lambda body: says("a"), "vllm")
    with pytest.raises(DecodescopeError, match=r"grammar\.after has no effect on the server"):
        run_on(server.url, grammar={"format": "json", "text": "{}", "after": "</think>"})


@pytest.mark.parametrize("after", ["</think>", "</think>\n\n", "Answer: ", '"a"', '"a":', r"\text"])
def test_the_form_keeps_the_text_whole(qtbot, tiny_spec, after):
    qtbot.addWidget(fields := Fields(declared_in("grammar")))
    fields.fill(tiny_spec(grammar=GRAMMAR | {"after": after}))
    assert fields.values()["grammar.after"] == after
