"""Requests with settings of their own, in one batch, are held to runs of each alone."""

import json
import re

import numpy as np
import pytest

import decodescope
from decodescope.analysis.requests.outputs import request_reports
from decodescope.spec.resolving import changed
from decodescope.studies.experiment import plans
from in_process import run_here

DIGITS = {"grammar.format": "regex", "grammar.text": "[0-9]{6}"}
WORD = {"grammar.format": "gbnf", "grammar.text": "root ::= [x-z]{5}"}
OWN = [
    {"sampling.temperature": 0, "max_tokens": 5},
    {"sampling.top_k": 4, "sampling.seed": 77, "max_tokens": 30} | DIGITS,
    {"sampling.temperature": 0.5, "sampling.top_p": 0.8, "sampling.repetition_penalty": 3},
    {"sampling.min_p": 0.2, "min_tokens": 9, "sampling.repetition_penalty": 0.5} | WORD,
    {},
]


def prompts(*settings):
    return [{"text": f"abab {index}", "settings": own} for index, own in enumerate(settings)]


@pytest.mark.parametrize(
    "shared",
    [{}, {"grammar": {"strategy": "sample-first"}}, {"speculation": {"draft": "ngram"}}],
    ids=["plain", "sample-first", "ngram"],
)
def test_each_gets_the_tokens_that_it_would_alone(run, tiny_spec, engine, tmp_path, shared):
    together = run(prompts=prompts(*OWN), batch_size=4, max_tokens=12, **shared)
    assert together.steps["batch"].max() == 4
    for index, own in enumerate(OWN):
        changes = {"prompt": f"abab {index}", "max_tokens": 12, "sampling.seed": index} | own
        if "grammar" in shared and "grammar.text" in own:
            changes["grammar.strategy"] = "sample-first"
        alone = engine.run(changed(tiny_spec(), changes), tmp_path / f"alone{index}.h5")
        assert together.output_ids(index).tolist() == alone.output_ids(0).tolist(), own
    reports = request_reports(together)
    assert re.fullmatch("[0-9]{6}", reports[1].text) and re.fullmatch("[x-z]{5}", reports[3].text)
    assert [report.seed for report in reports] == [0, 77, 2, 3, 4]


def test_greedy_requests_stay_greedy_beside_sampled_ones(run, tiny_model):
    own = prompts({"sampling.temperature": 0}, {"sampling.temperature": 2}, {"sampling.top_k": 1})
    expected = run(prompts=[one["text"] for one in own], sampling={"temperature": 0})
    for more in ({"sampling": {"sampler": "transformers"}}, {"speculation": {"draft": tiny_model}}):
        session = run(prompts=own, batch_size=3, **more)
        same = [np.array_equal(session.output_ids(at), expected.output_ids(at)) for at in range(3)]
        assert same == [True, False, True]


def test_a_grammar_is_compiled_once_on_the_clock_of_its_first_request(run):
    session = run(prompts=prompts(DIGITS, {}, DIGITS, WORD), concurrency=1)
    reports = request_reports(session)
    assert [report.compile_ms > 0 for report in reports] == [True, False, False, True]
    for one in reports:
        assert one.queue_ms >= 0
        assert (
            one.queue_ms + one.compile_ms + one.prefill_ms + one.first_sample_ms
            == pytest.approx(one.ttft_ms)
        )
    assert session.info.grammar_engine == "llguidance and xgrammar"
    assert "(no grammar)" in decodescope.table(session, "places")["place"]


def test_a_bad_grammar_fails_its_request_alone(run):
    refused = json.dumps({"type": "array", "uniqueItems": True})
    bad = [
        {"grammar.format": "json", "grammar.text": text} for text in ('{"name": "Ann"}', refused)
    ]
    reports = request_reports(
        run(prompts=prompts(*bad, {}), grammar={"format": "regex", "text": "ok"}, batch_size=2)
    )
    assert [report.finish_reason for report in reports] == ["error", "error", "eos"]
    assert "not a JSON Schema" in reports[0].problem and "uniqueItems" in reports[1].problem
    assert reports[2].text == "ok"


def test_a_sweep_keeps_them_unless_it_varies_them(run):
    session = run(prompts=prompts(DIGITS | {"max_tokens": 4}, {"max_tokens": 2}))
    assert session.info.spec.grammar.per_prompt
    forced = plans.vary(session, plans.parse_variants(["grammar-engine=xgrammar", "grammar=none"]))
    engines = [run_here(spec).info.grammar_engine for spec in forced.specs.values()]
    assert forced.forced and engines == ["llguidance", "xgrammar", None]
    free = plans.vary(session, plans.parse_variants(["max-tokens=3"]))
    assert [len(run_here(spec).output_ids(1)) for spec in free.specs.values()] == [2, 3]


def test_a_bad_logit_bias_fails_its_request_alone(run):
    biases = [{"sampling.logit_bias": [f"{token}=1"]} for token in (5, 99999)]
    session = run(prompts=prompts(*biases, {}), max_tokens=2, min_tokens=2)
    reports = request_reports(session)
    assert [report.finish_reason for report in reports] == ["length", "error", "length"]
    assert re.match("The prompt of request 1 .* names token 99,999", reports[1].problem)
    assert session.tables["results"][["request", "step"]][0].tolist() == (1, -1)
