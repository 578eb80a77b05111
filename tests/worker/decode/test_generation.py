"""Whole runs of a tiny model, against transformers."""

import math
import re

import numpy as np
import pytest
import torch
import transformers

import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.timing.machine import peak_memory
from decodescope.analysis.timing.stages import stage_names, stage_times
from decodescope.analysis.tokens.candidates import candidates
from decodescope.presentation.setup import describe_setup
from decodescope.session.stages import TIMED_STAGES
from ggufs import save_gguf

GREEDY = {"temperature": 0}
TOKENIZER = tiny.make_tokenizer()


def only_request(session):
    (request,) = request_reports(session)
    return request


def regex(pattern, engine="auto"):
    return {"format": "regex", "text": pattern, "engine": engine}


def model_probabilities(request):
    """At each output position, from one pass with no cache."""
    with torch.no_grad():
        logits = tiny.make_model()(torch.tensor([request.prompt_ids + request.token_ids])).logits
    return logits[0, len(request.prompt_ids) - 1 : -1].double().softmax(-1).numpy()


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_equals_generate(run, penalty):
    request = only_request(run(sampling=GREEDY | {"repetition_penalty": penalty}, max_tokens=60))
    messages = [{"role": "user", "content": "Hello"}]
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert request.prompt_ids == prompt
    assert request.token_ids == tiny.greedy(
        tiny.make_model(), prompt, 60, repetition_penalty=penalty
    )


def test_gguf_runs_and_is_labelled(engine, tiny_spec, tmp_path):
    model, updates = tiny.make_model(), []
    spec = tiny_spec(
        model=save_gguf(tmp_path / "tiny.gguf", model), runtime="transformers", sampling=GREEDY
    )
    session = engine.run(spec, tmp_path / "a.h5", on_update=updates.append)
    request = only_request(session)
    assert request.token_ids == tiny.greedy(model, request.prompt_ids, 24)
    assert any("not llama.cpp's" in note for note in session.info.notes)
    assert any(re.search("needs .* kB of the ", getattr(update, "text", "")) for update in updates)


def test_recorded_facts_equal_a_plain_calculation(run):
    session = run(grammar=regex("[a-j]{12}"), sampling={"temperature": 0.5, "top_k": 3})
    request = only_request(session)
    assert re.fullmatch("[a-j]{12}", request.text)
    letters = TOKENIZER.convert_tokens_to_ids([*"abcdefghij", "ca"])
    for index, p in enumerate(model_probabilities(request)[:5]):
        token, row = session.probes[index], session.distribution(index)
        chosen = request.token_ids[index]
        kept = sorted(letters, key=lambda each: -p[each])[:3]
        assert math.exp(token["logprob"]) == pytest.approx(p[chosen], rel=1e-3)
        assert token["rank"] == 1 + (p > p[chosen]).sum()
        assert token["entropy"] == pytest.approx(-(p * np.log2(p)).sum(), rel=1e-4)
        assert (token["allowed_count"], token["kept_count"]) == (len(letters), 3)
        assert math.exp(token["allowed_logprob"]) == pytest.approx(p[letters].sum(), rel=1e-3)
        final = p[chosen] ** 2 / (p[kept] ** 2).sum()
        assert token["final_probability"] == pytest.approx(final, rel=1e-3)
        for column, values in (("histogram", p), ("allowed_histogram", p[letters])):
            assert row[column].tolist() == np.histogram(np.log10(values), 64, (-16, 0))[0].tolist()
        listed = {candidate.token_id: candidate for candidate in candidates(session, index)}
        assert set(np.argsort(-p)[:10]) <= set(listed)
        assert {candidate for candidate in listed if listed[candidate].final_probability} == set(
            kept
        )
        for token_id, candidate in listed.items():
            expected = pytest.approx(p[token_id] / p[letters].sum(), rel=1e-3)
            assert candidate.grammar_probability == (expected if token_id in letters else None)


def test_steps_tile_the_run_and_stages_fit_inside_them(run):
    session = run(grammar=regex("[a-z]{20}"))
    steps, request = session.steps, only_request(session)
    assert steps["prefill"].tolist() == [1] + [0] * (len(steps) - 1)
    assert steps["start_ms"][1:] == pytest.approx((steps["start_ms"] + steps["total_ms"])[:-1])
    assert request.ttft_ms == pytest.approx(request.compile_ms + steps["total_ms"][0])
    for stage in stage_names(session):
        assert (stage_times(steps, stage) >= -1e-9).all(), stage
    for stage in TIMED_STAGES:
        wall, cpu = steps[f"{stage}_wall_ms"], steps[f"{stage}_cpu_ms"]
        if stage in ("draft", "verify", "rollback", "grammar_rollback", "schedule"):
            assert np.isnan(wall).all() and np.isnan(cpu).all(), stage
        else:
            assert (wall > 0).all() and cpu.sum() > 0, stage


def test_a_seed_repeats_a_run(run):
    first, again, other = (run(sampling={"seed": seed}).tokens["id"] for seed in (7, 7, 8))
    assert first.tolist() == again.tolist() != other.tolist()


def test_the_model_stays_loaded_until_its_files_change(run, tmp_path):
    folder = tiny.save(tmp_path / "model")
    assert run(model=folder).info.setup.load_ms > 0
    assert run(model=folder).info.setup.load_ms is None
    tiny.save(tmp_path / "model", tiny.make_model(num_hidden_layers=1))
    assert run(model=folder).info.setup.load_ms > 0


@pytest.mark.parametrize("settings", [{}, {"raw": True}, {"raw": True, "prompt": "<s>Hello"}])
def test_one_bos(run, settings):
    prompt = only_request(run(**settings)).prompt_ids
    assert prompt[0] == tiny.BOS and prompt.count(tiny.BOS) == 1
    assert ("<|user|>" in TOKENIZER.decode(prompt)) == (not settings)


def test_a_stop_string_across_tokens_cuts_the_text(run):
    request = only_request(run(grammar=regex("xyzw+"), stop=["yz"]))
    assert (request.text, request.finish_reason, len(request.token_ids)) == ("x", "stop", 3)
    assert request.flags == ["invalid"]


def test_a_character_split_over_tokens(run):
    request = only_request(run(grammar=regex("€")))
    assert (request.text, request.finish_reason, request.token_ids[-1]) == ("€", "eos", tiny.EOS)
    assert len(request.token_ids) >= 3


def test_a_full_context_ends_the_run(run, tmp_path):
    folder = tiny.save(
        tmp_path / "m", tiny.make_model(transformers.GPT2Config, max_position_embeddings=16)
    )
    request = only_request(run(model=folder, grammar=regex("x+y{50}")))
    assert len(request.prompt_ids + request.token_ids) == 16
    assert (request.finish_reason, request.flags) == ("context", ["cut_off"])


@pytest.mark.parametrize(
    "grammar", [None, regex(".{20}", "xgrammar"), regex(".{20}", "llguidance")]
)
def test_logits_past_the_vocabulary_are_never_drawn(run, tmp_path, grammar):
    model = tiny.make_model(vocab_size=len(TOKENIZER) + 56)
    model.lm_head.weight.data[len(TOKENIZER) :] *= 100
    session = run(model=tiny.save(tmp_path / "model", model), grammar=grammar)
    assert session.outcome.status == "finished"
    assert session.tokens["id"].max() < len(TOKENIZER)


def test_timing_only_leaves_out_the_probe_and_changes_no_token(run):
    full, timing = run(), run(detail="timing")
    assert timing.tokens["id"].tolist() == full.tokens["id"].tolist()
    assert len(timing.probes) == len(timing.wide["distributions"]) == 0


@pytest.mark.parametrize("runtime", ["static", "eager"])
def test_cache_use_equals_the_size_worked_out_on_paper(run, runtime):
    session = run(runtime=runtime, grammar=regex("[d-j]{9}"))
    cached = len(only_request(session).prompt_ids) + 9
    assert session.steps["cached_tokens"][-1] == cached
    # Two layers, keys and values, two heads of eight float32 values.
    assert peak_memory(session).cache_bytes == cached * 2 * 2 * 2 * 8 * 4
    assert peak_memory(session).used_bytes > 1e8


@pytest.mark.parametrize("name", ["", "config.json", "shape.json"])
def test_random_weights_need_only_a_config(run, tmp_path, name):
    (folder := tmp_path / "shape").mkdir()
    tiny.make_model(vocab_size=5000).config.to_json_file(folder / (name or "config.json"))
    session = run(model=str(folder / name), random_weights=True, grammar=regex("[a-z]{9}"))
    assert re.fullmatch("[a-z]{9}", only_request(session).text)
    assert session.vocabulary_size == 5000
    assert "random weights" in describe_setup(session)["Model"]
    assert any("stand-in" in note for note in session.info.notes)


def test_random_weights_use_the_real_tokenizer_where_there_is_one(run):
    session = run(random_weights=True)
    assert only_request(session).prompt_ids == only_request(run()).prompt_ids
    assert len(session.info.notes) == 1 and "random" in session.info.notes[0]


def test_a_tokenizer_with_more_tokens_than_the_model(run, tmp_path):
    folder = tiny.save(tmp_path / "model", tokenizer=tiny.make_tokenizer(["<image>"]))
    session = run(model=folder, prompts=["a", "a<image>", "b"], max_tokens=3, keep_logits=[0])
    first, refused, last = request_reports(session)
    assert first.finish_reason == last.finish_reason == "length"
    assert "holds the token <image>" in refused.problem
    saved = session.wide["logits"][: session.vocabulary_size]
    assert (saved["logit"][-1], saved["allowed"][-1]) == (-math.inf, 0)
    assert np.isfinite(saved["logit"][:-1]).all() and saved["allowed"][:-1].all()


@pytest.mark.parametrize(("least", "text"), [(2, "x"), (3, "xyzxy"), (6, "xyzxy"), (7, "xyzxyyzw")])
def test_a_stop_string_must_end_after_the_minimum_length(run, least, text):
    assert only_request(run(grammar=regex("xyzxyyzw"), stop=["yz"], min_tokens=least)).text == text


@pytest.mark.parametrize("sampler", ["decodescope", "transformers"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bias_that_leaves_no_token_is_named(run, sampler, temperature):
    own = {"sampling.logit_bias": [f"{tiny.EOS}=-inf"]}
    session = run(
        prompts=[{"text": "a", "settings": own}, {"text": "b"}],
        grammar=regex("xy"),
        sampling={"sampler": sampler, "temperature": temperature},
    )
    banned, free = request_reports(session)
    assert banned.problem.startswith("At token 2 the logit bias bans") and free.text == "xy"
