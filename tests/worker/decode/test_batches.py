import math
import re

import numpy as np
import pytest

import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.requests.outputs import request_reports

PROMPTS = ["a", "A longer prompt", "cat", "Short", "The longest prompt of them all", "ok", "Hi"]
LETTERS = {"format": "regex", "text": "[a-z]{1,12}[0-9]"}


def outputs(session):
    return [request.token_ids for request in request_reports(session)]


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_each_greedy_request_equals_generate(run, device, batch_size):
    sampling = {"temperature": 0, "repetition_penalty": 1.3}
    session = run(prompts=PROMPTS, batch_size=batch_size, sampling=sampling, device=device)
    model = tiny.make_model().to(device)
    for request in request_reports(session):
        assert request.token_ids == tiny.greedy(
            model, request.prompt_ids, 24, repetition_penalty=1.3
        )
    assert session.steps["batch"].max() == batch_size


@pytest.mark.parametrize("engine_name", ["llguidance", "xgrammar"])
def test_a_request_has_its_own_seed_and_grammar_state(run, device, engine_name):
    common = {"grammar": LETTERS | {"engine": engine_name}, "device": device}
    together = run(prompts=PROMPTS, batch_size=3, sampling={"seed": 5}, **common)
    for prompt, request in zip(PROMPTS, request_reports(together), strict=True):
        alone = run(prompt=prompt, sampling={"seed": request.seed}, **common)
        assert outputs(alone) == [request.token_ids]
        assert re.fullmatch(LETTERS["text"], request.text)
        own = together.probes[together.tokens["request"] == request.seed - 5]
        assert own["logprob"] == pytest.approx(alone.probes["logprob"], abs=1e-3)
        assert own["allowed_count"].tolist() == alone.probes["allowed_count"].tolist()


def test_a_finished_request_frees_its_slot_at_once(run):
    session = run(prompts=PROMPTS, batch_size=3, grammar=LETTERS)
    steps, (prefills,) = session.steps, session.steps["prefill"].nonzero()
    assert len({len(ids) for ids in outputs(session)}) > 1
    assert len(prefills) == len(PROMPTS)
    early = steps[: prefills[-1]]
    assert set(early["batch"][early["prefill"] == 0]) == {3}
    assert np.bincount(session.tokens["step"]).tolist() == steps["batch"].tolist()
    waits = [request.ttft_ms for request in request_reports(session)]
    assert waits == pytest.approx((steps["start_ms"] + steps["total_ms"])[prefills])


def test_one_prompt_fills_a_batch_of_256(run, device):
    session = run(batch_size=256, grammar={"format": "regex", "text": "[d-j]{6}"}, device=device)
    assert session.steps["batch"][256:].tolist() == [256] * 6
    assert len({tuple(ids) for ids in outputs(session)}) > 100


def test_a_request_that_fails_does_not_end_the_others(run, tmp_path, device):
    model = tiny.make_model()
    model.model.embed_tokens.weight.data[tiny.make_tokenizer().convert_tokens_to_ids("!")] = (
        math.nan
    )
    folder = tiny.save(tmp_path / "model", model)
    session = run(
        model=folder, prompts=["a", "b!", "c"], batch_size=2, grammar=LETTERS, device=device
    )
    assert [request.finish_reason for request in request_reports(session)] == [
        "eos",
        "error",
        "eos",
    ]
    assert session.outcome.status == "finished" and len(session.probes) == len(session.tokens)
    (error,) = (finding for finding in findings(session) if finding.kind == "error")
    assert error.requests == [1] and "NaN" in error.message
