"""--like: a stack's choices, wherever the user made none."""

import json

import llama_cpp
import numpy as np
import pytest

from decodescope.analysis.findings import findings
from decodescope.analysis.tokens.funnel import sampler_input, saved_logits
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.stacks.facts import engine_of
from decodescope.worker.grammars.adapters.llama_cpp_engine import Candidates
from decodescope_app.setup_files import save_run_file

LETTERS = {"format": "gbnf", "text": "root ::= [a-h]{30}"}


def choices(session):
    info, sampling = session.info, session.info.spec.sampling
    return info.grammar_engine, info.spec.grammar.strategy, sampling.order, *sampling.params


@pytest.mark.parametrize(
    ("like", "expected"),
    [
        ("llama.cpp", ("llama.cpp", "sample-first", "llama.cpp", 0.8, 40, 0.95, 0.05)),
        ("ollama", ("llama.cpp", "mask-first", "llama.cpp", 0.8, 40, 0.9, 0)),
        ("vllm", ("xgrammar", "mask-first", "vllm", 1, 0, 1, 0)),
        ("sglang", ("xgrammar", "mask-first", "sglang", 1, 0, 1, 0)),
        ("transformers", ("xgrammar", "mask-first", "transformers", 0, 50, 1, 0)),
    ],
)
def test_each_stack_fresh_and_from_another_ones_session(run, engine, tmp_path, like, expected):
    assert choices(run(like=like, grammar=LETTERS)) == expected
    for earlier in (None, "llama.cpp"):
        spec = changed(run(like=earlier, grammar=LETTERS).spec_to_repeat(), {"like": like})
        assert choices(engine.run(spec, tmp_path / "again.h5", overwrite=True)) == expected


def test_what_the_user_gives_stays_even_at_our_default(run, tiny_spec, window, tmp_path):
    given = {
        "like": "ollama",
        "sampling": {"temperature": 1},
        "grammar": LETTERS | {"engine": "xgrammar"},
    }
    session = run(**given)
    assert choices(session) == (
        "xgrammar",
        "mask-first",
        "llama.cpp",
        1,
        40,
        0.9,
        0,
    )
    save_run_file(spec := session.spec_to_repeat(), tmp_path / "a.yaml")
    window.form.fill(spec)
    assert make_spec(read_run_file(tmp_path / "a.yaml")) == window.form.spec() == tiny_spec(**given)


def test_ollamas_penalty_is_llama_cpps_over_the_last_64_tokens(run):
    session = run(
        like="ollama", prompt="The quick brown fox" + "z" * 62, min_tokens=5, keep_logits=[9]
    )
    assert session.info.spec.sampling.repeat_last_n == 64
    raw = saved_logits(session, 9)
    penalties = llama_cpp.llama_sampler_init_penalties(len(raw), 64, 1.1, 0, 0)
    for token in [*session.prompt_ids(0), *session.output_ids(0)[:9]]:
        llama_cpp.llama_sampler_accept(penalties, int(token))
    theirs = Candidates(np.arange(len(raw)))
    theirs.data["logit"] = raw["logit"]
    llama_cpp.llama_sampler_apply(penalties, theirs._reference)
    assert sampler_input(session, 9, raw) == pytest.approx(theirs.data["logit"], rel=1e-6)
    # The loop drew from those logits too.
    top = session.distribution(9)
    first, second = top["candidate_id"][2, :2]
    gap = np.log(
        top["candidate_final_probability"][2, 0] / top["candidate_final_probability"][2, 1]
    )
    assert gap * 0.8 == pytest.approx(
        theirs.data["logit"][first] - theirs.data["logit"][second], abs=1e-4
    )


def test_sglangs_repetition_penalty_leaves_the_prompt_alone(run):
    def logprobs(like):
        sampling = {"temperature": 1, "repetition_penalty": 0.05}
        probes = run(like=like, sampling=sampling, max_tokens=1).probes
        return probes["final_probability"][0], np.exp(probes["logprob"][0])

    (final, plain), (boosted, unboosted) = logprobs("sglang"), logprobs("vllm")
    assert final == pytest.approx(plain, rel=1e-3) and boosted > 2 * unboosted


def test_vllm_falls_back_to_llguidance_for_what_xgrammar_would_ignore():
    def engine(field):
        return engine_of("vllm", "json", json.dumps({"type": "object", "properties": {"a": field}}))

    assert (
        engine({"type": "string", "format": "date"})
        == engine({"type": "string", "maxLength": 3})
        == "xgrammar"
    )
    assert (
        engine({"type": "string", "pattern": "a", "maxLength": 3})
        == engine({"type": "number", "multipleOf": 2})
        == "llguidance"
    )


def test_a_cure_is_given_in_the_stacks_own_words(run):
    def advice(like, **more):
        session = run(like=like, grammar=LETTERS, **{"max_tokens": 3} | more)
        return " ".join(finding.advice for finding in findings(session))

    assert "send `options.num_predict: 6`" in advice("ollama") and "`n_predict: 6`" in advice(
        "llama.cpp"
    )


def test_the_window_of_a_penalty_that_is_left_to_the_stack(run):
    sampling = run(like="ollama", sampling={"repeat_last_n": 8}).info.spec.sampling
    assert (sampling.repetition_penalty, sampling.repeat_last_n) == (1.1, 8)


def test_a_run_file_can_say_off_without_quotes(tmp_path):
    (tmp_path / "a.yaml").write_text("prompt: Hi\nflash_attention: off")
    assert make_spec(read_run_file(tmp_path / "a.yaml")).flash_attention == "off"
