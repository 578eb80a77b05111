"""The further stages in whole runs: what is drawn, recorded and shown."""

import numpy as np
import pytest

import decodescope
from decodescope.analysis.tokens.funnel import funnel
from decodescope.errors import DecodescopeError

CHAIN = {
    "temperature": 0.4,
    "top_k": 12,
    "min_p": 0.05,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.1,
    "dry_multiplier": 0.8,
    "dry_allowed_length": 1,
    "xtc_probability": 0.5,
    "order": "llama.cpp",
}
LETTERS = {"format": "regex", "text": "[a-f]{30}"}
MIROSTAT = {"mirostat": 2, "mirostat_tau": 1.5, "mirostat_eta": 0.5}


def funnel_at(session, index):
    return funnel(session, index, session.spec_at(index).sampling.params)


@pytest.mark.parametrize(
    "sampling", [CHAIN, MIROSTAT, MIROSTAT | {"mirostat": 1}, CHAIN | {"temperature": 0}]
)
def test_the_funnel_ends_with_what_the_run_drew_from(run, sampling):
    session = run(sampling=sampling, grammar=LETTERS, max_tokens=25, keep_logits=range(25))
    for index, token in enumerate(session.tokens["id"]):
        shown, probe = funnel_at(session, index), session.probes[index]
        (fate,) = (fate for fate in shown.fates if fate.token_id == token)
        assert fate.final_probability == pytest.approx(probe["final_probability"], rel=1e-3)
        assert shown.stages[-1].tokens == probe["kept_count"]
        assert all(stage.time_ms > 0 for stage in shown.stages if stage.name == "dry")


def test_without_full_logits_the_funnel_still_follows_penalties_and_xtc(run):
    exact, rough = (
        run(sampling=CHAIN, grammar=LETTERS, max_tokens=25, keep_logits=kept)
        for kept in (range(25), ())
    )
    acted = {"xtc": 0, "dry": 0}
    for index in range(17, 25):
        truth, guess = funnel_at(exact, index), funnel_at(rough, index)
        assert not guess.exact
        assert [one[:2] for one in guess.stages] == [one[:2] for one in truth.stages]
        finals = [
            {one.token_id: one.final_probability for one in side.fates if not one.removed_by}
            for side in (truth, guess)
        ]
        assert finals[1] == pytest.approx(finals[0], abs=1e-4)
        for stage in truth.stages:
            acted[stage.name] = acted.get(stage.name, 0) + bool(stage.examples)
    assert 0 < acted["xtc"] < 8 and acted["dry"]


def test_mirostat_moves_its_bound_by_each_tokens_surprise(run):
    session = run(sampling=MIROSTAT, grammar=LETTERS, max_tokens=25)
    errors = -np.log2(session.probes["final_probability"][:-1]) - 1.5
    bounds = session.tables["sampler_stages"]["mirostat_mu"][1:]
    assert bounds == pytest.approx(3 - 0.5 * errors.cumsum(), abs=1e-4)


def test_only_the_stages_that_are_on_run_and_are_timed(run):
    session = run(sampling=CHAIN, max_tokens=6, min_tokens=6, detail="timing")
    times = decodescope.report(session)["sampler_stages"]
    assert list(times) == ["penalties", "dry", "top_k", "min_p", "xtc", "temperature"]
    rows = session.tables["sampler_stages"]
    assert np.all(sum(rows[f"{name}_ms"] for name in times) < session.steps["sampling_wall_ms"])
    assert decodescope.report(run(sampling={"top_k": 3}))["sampler_stages"] == {}


def test_drafts_leave_the_tokens_as_they_were(run):
    settings = {"sampling": CHAIN, "grammar": {"format": "regex", "text": "[abc]{60}"}}
    plain = run(**settings, max_tokens=60)
    drafted = run(**settings, max_tokens=60, speculation={"draft": "ngram"})
    assert drafted.tables["rounds"]["accepted"].sum() > 3
    assert drafted.tokens["id"].tolist() == plain.tokens["id"].tolist()


def test_a_users_function_gets_adjusted_logits_and_the_four_settings(run, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def sample(logits, *, temperature, top_k, top_p, min_p, generator):\n"
        "    return logits.argmax(-1)\n"
    )
    stages = {"dry_multiplier": 2, "presence_penalty": 0.2, "logit_bias": ["70=5"]}
    theirs = run(sampling=stages | {"sampler": f"{file}:sample"}, max_tokens=20).tokens["id"]
    ours = run(sampling=stages | {"temperature": 0}, max_tokens=20).tokens["id"]
    assert theirs.tolist() == ours.tolist() and theirs[0] == 70 and len(set(theirs)) > 1


def test_a_prompt_has_stages_of_its_own(run):
    own = {"sampling.logit_bias": ["70=99"], "sampling.mirostat": 2}
    session = run(
        prompts=[{"text": "a", "settings": own}, {"text": "a"}], batch_size=2, max_tokens=4
    )
    first, second = (set(session.tokens["id"][rows]) for rows in session.tokens_by_request)
    assert first == {70} != second


def test_like_decides_whether_the_prompt_counts_and_what_mirostat_replaces(run):
    def resolved(like, **sampling):
        return run(like=like, sampling=sampling, max_tokens=1).info.spec.sampling.chain_params

    assert resolved("llama.cpp", presence_penalty=1)[7:9] == (64, True)
    assert resolved("vllm", presence_penalty=1)[7:9] == (None, False)
    assert resolved("llama.cpp", mirostat=2).basic == (0.8, 0, 1, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": MIROSTAT, "speculation": {"draft": "ngram"}}, "cannot verify drafts"),
        ({"sampling": MIROSTAT, "grammar": LETTERS | {"strategy": "sample-first"}}, "mask-first"),
        ({"sampling": {"sampler": "transformers", "xtc_probability": 1}}, "has XTC"),
        ({"sampling": {"logit_bias": ["999999=1"]}}, "names token 999,999"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, settings, words):
    with pytest.raises(DecodescopeError, match=words):
        run(**settings)
