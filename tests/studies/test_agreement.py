import json
from threading import Event

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import decodescope
import tiny
from decodescope.studies.answers import agreement as measuring
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.trials import run_experiment
from exported import csv_rows
from ggufs import quantised, save_gguf

PROMPTS = ["Hello", "A cat"]


def noisy_model():
    model = tiny.make_model()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("noisy"), noisy_model())


@torch.no_grad()
def direct(session):
    """By request and position: the KL and the two likeliest tokens, from whole uncached passes."""
    models, expected = (tiny.make_model(), noisy_model()), {}
    for request in range(len(session.requests)):
        prompt, output = session.prompt_ids(request).tolist(), session.output_ids(request).tolist()
        ids = torch.tensor([prompt + output[:-1]])
        p, q = (Categorical(logits=model(ids).logits[0, len(prompt) - 1 :]) for model in models)
        tops = zip(p.probs.argmax(1).tolist(), q.probs.argmax(1).tolist(), strict=True)
        for position, figures in enumerate(zip(kl_divergence(p, q).tolist(), tops, strict=True)):
            expected[request, position] = figures
    return expected


def test_the_kl_of_each_token_is_that_of_a_direct_computation(run, engine, noisy):
    session = run(prompts=PROMPTS, batch_size=2, grammar={"format": "regex", "text": "[a-z]{20}"})
    result = decodescope.sweep(session, {"noisy": {"model": noisy}}, repeats=1, engine=engine)
    agreement, expected = result.variants[0].agreement, direct(session)
    kl = {(token.request, token.position): token.kl for token in agreement.per_token}
    assert kl == pytest.approx({place: own for place, (own, _) in expected.items()}, rel=1e-3)
    same = [first == second for _, (first, second) in expected.values()]
    assert [token.same_top for token in agreement.per_token] == same and 0 < sum(same) < len(same)
    assert (agreement.worst.request, agreement.worst.position) == max(expected, key=expected.get)
    data = decodescope.report(result)["agreement"]
    assert data["top1"] == pytest.approx(sum(same) / len(same))
    assert data["mean_kl"] == pytest.approx(sum(kl.values()) / len(kl))
    assert decodescope.table(result, "agreement")["kl"].tolist() == list(kl.values())


def test_recorded_sessions_give_a_bound_and_running_them_again_the_figure(run, engine, noisy):
    settings = {
        "prompts": [f"{n}" for n in range(6)],
        "sampling": {"temperature": 0, "repetition_penalty": 1.5},
        "min_tokens": 4,
        "max_tokens": 8,
    }
    first, second = run(**settings), run(**settings, model=noisy)
    expected = direct(first)
    recorded = decodescope.compare(first, second).variants[0].agreement
    shared = [
        (request, position)
        for request, position in expected
        if first.output_ids(request)[:position].tolist()
        == second.output_ids(request)[:position].tolist()
    ]
    assert [(token.request, token.position) for token in recorded.per_token] == shared
    assert recorded.mean_kl is None and recorded.mean_kl_at_least > 0 and shared != list(expected)
    for token in recorded.per_token:
        kl, (base_top, top) = expected[token.request, token.position]
        assert token.kl is None and token.kl_at_least <= kl and token.same_top == (base_top == top)
    assert "at least" in decodescope.markdown(decodescope.compare(first, second))
    again = decodescope.compare(first, second, repeats=1, engine=engine).variants[0].agreement
    assert [token.kl for token in again.per_token] == pytest.approx(
        [kl for kl, _ in expected.values()], rel=1e-3
    )


def test_a_model_agrees_with_itself_and_timing_alone_records_no_agreement(run, engine):
    session = run()
    agreement = (
        decodescope.compare(session, session, repeats=1, engine=engine).variants[0].agreement
    )
    assert (agreement.top1, agreement.mean_kl) == (1, pytest.approx(0, abs=1e-9))
    assert decodescope.compare(session, run(detail="timing")).variants[0].agreement is None
    assert decodescope.compare(session, run(prompt="Other")).variants[0].agreement is None


def test_another_vocabulary_has_no_kl(run, engine, tmp_path):
    tokenizer = tiny.make_tokenizer(["<more>"])
    other = tiny.save(tmp_path / "other", tiny.make_model(vocab_size=len(tokenizer)), tokenizer)
    result = decodescope.sweep(run(), {"other": {"model": other}}, repeats=1, engine=engine)
    assert result.variants[0].agreement is None and "another vocabulary" in result.notes[0]


def test_a_long_session_is_compared_in_part_and_a_stop_keeps_the_rest(
    run, engine, noisy, monkeypatch
):
    monkeypatch.setattr(measuring, "_MOST_TOKENS", 30)
    plan = plans.vary(run(prompts=PROMPTS, min_tokens=24), {"noisy": {"model": noisy}})
    result = run_experiment(engine, plan, 1)
    assert result.variants[0].agreement.per_token[-1].position == 5
    assert "of the first 30 tokens" in decodescope.markdown(result)
    stop = Event()
    result = run_experiment(
        engine, plan, 3, stop=stop, on_update=lambda now: "distrib" in now.text and stop.set()
    )
    assert result.repeats == 1 and result.variants[0].answers


def test_a_coarser_quantisation_strays_further(run, cli, tmp_path):
    whole = save_gguf(tmp_path / "tiny.gguf", tiny.make_model())
    run(model=whole)
    models = ",".join(quantised(whole, kind) for kind in ("Q8_0", "Q4_0"))
    ran = cli("sweep", "0.h5", "--vary", f"model={models}", "--repeats", 1, "--json", "-o", "s.h5")
    q8, q4 = (variant["agreement"] for variant in json.loads(ran.stdout)["variants"])
    assert 0 < 10 * q8["mean_kl"] < q4["mean_kl"] and q4["top1"] <= q8["top1"]
    assert cli("export", "s.h5", "-o", "s.csv", "--table", "agreement").returncode == 0
    assert len(csv_rows(tmp_path / "s.csv")) == q8["tokens"] + q4["tokens"]
