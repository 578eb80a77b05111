"""The acceptance rules, the settings and the statistics."""

import csv
import json

import numpy as np
import pytest
import torch
import yaml

import tiny
from decodescope.analysis.findings import findings
from decodescope.analysis.report import session_report
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.speculation.payoff import lengths_to_check, payoff
from decodescope.api import _given
from decodescope.errors import DecodescopeError
from decodescope.sampling.samplers import OURS, SamplingParams, rule_of
from decodescope.spec.groups.speculation import Speculation
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.sampler_check.judging.judge import Judge
from decodescope.worker.speculation import speculator
from decodescope_app.cli.export import export_result
from in_process import run_here
from paper import paper_speculation

A, B, C, D = tiny.ids("WXYZ")


def drawn(tiny_spec, tmp_path, target, draft, device="cpu", **settings):
    """How often each was put out, over many rounds."""
    spec = tiny_spec(
        model=tiny.save_choosing(tmp_path / "target", target),
        speculation={
            "draft": tiny.save_choosing(tmp_path / "draft", draft),
            "max_draft_len": 3,
            "baseline": False,
        },
        **{"prompt": "P", "raw": True, "batch_size": 32, "max_tokens": 160, "detail": "timing"},
        device=device,
        **settings,
    )
    session = run_here(spec)
    return np.bincount(session.tokens["id"], minlength=D + 1)[[A, B, C, D]], session_report(
        session
    )["speculation"]


def failures(target, counts, params):
    with np.errstate(divide="ignore"):
        judge = Judge(np.log(np.float32(target)), params, rule_of(OURS), row_count=1)
    return judge.row("", counts).failures


TARGET, DRAFT = [0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    "params",
    [SamplingParams(), SamplingParams(0.7, top_k=3), SamplingParams(1.5, top_p=0.7, min_p=0.1)],
)
def test_sampled_output_passes_the_verifier(tiny_spec, tmp_path, params, device):
    counts, figures = drawn(tiny_spec, tmp_path, TARGET, DRAFT, device, sampling=params._asdict())
    assert not failures(TARGET, counts, params)
    if params == SamplingParams():
        # The sum of the smaller probabilities. Accepting only an equal draw would give 0.2.
        assert figures["per_position"][0] == pytest.approx(0.6, abs=0.04)


def test_sampled_output_under_a_grammar_passes_it_too(tiny_spec, tmp_path):
    counts, figures = drawn(
        tiny_spec, tmp_path, TARGET, DRAFT, grammar={"format": "regex", "text": "S[WXY]{999}"}
    )
    assert (
        not failures([0.4, 0.3, 0.2, 0], counts, SamplingParams())
        and figures["rejected_by_grammar"] > 0
    )


def test_a_wrong_rule_fails_it(tiny_spec, tmp_path, monkeypatch):
    def redraw_from_the_target(target, proposal, drafts, to_accept, to_redraw):
        wanted, offered = (row.gather(-1, drafts[:, None])[:, 0] for row in (target, proposal))
        return torch.where(to_accept * offered < wanted, drafts, torch.multinomial(target, 1)[:, 0])

    monkeypatch.setattr(speculator, "rejection_sample", redraw_from_the_target)
    assert failures(TARGET, drawn(tiny_spec, tmp_path, TARGET, DRAFT)[0], SamplingParams())


def test_a_draft_chosen_by_argmax_does_not_tilt_the_output(tiny_spec, tmp_path):
    target, sampling = [0.5, 0.5, 0, 0], {"sampler": "transformers"}
    counts, figures = drawn(tiny_spec, tmp_path, target, [0.6, 0.4, 0, 0], sampling=sampling)
    assert not failures(target, counts, SamplingParams())
    assert figures["per_position"][0] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("prompt", "topk", "delta", "text"),
    [
        ("<P", 2, 0.15, "SXXXW"),
        ("<P", 1, 0.15, "SWWWW"),
        ("<P", 2, 0.05, "SWWWW"),
        ("<>P", 2, 0.15, "SWWWW"),
    ],
)
def test_relaxed_acceptance_holds_only_while_thinking(run, tmp_path, prompt, topk, delta, text):
    relaxed = {"relaxed": True, "relaxed_topk": topk, "relaxed_delta": delta}
    relaxed |= {"thinking_start": "<", "thinking_end": ">", "max_draft_len": 3}
    session = run(
        model=tiny.save_choosing(tmp_path / "target", TARGET),
        speculation=relaxed
        | {"draft": tiny.save_choosing(tmp_path / "draft", [0.1, 0.7, 0.1, 0.1])},
        **{"prompt": prompt, "raw": True, "max_tokens": 5, "sampling": {"temperature": 0}},
    )
    assert request_reports(session)[0].text == text
    (finding,) = (finding for finding in findings(session) if finding.kind == "relaxed")
    assert f"distribution: {text.count('X')} tokens" in finding.message


@pytest.mark.parametrize(
    ("block", "length"),
    [
        ("{decoding_type: MTP, num_nextn_predict_layers: 3}", 3),
        ("{decoding_type: MTP, max_draft_len: 0, num_nextn_predict_layers: 3}", 0),
        ("{decoding_type: mtp, max_draft_len: null}", 2),
    ],
)
def test_the_draft_length_is_the_same_from_a_file_and_from_python(tmp_path, block, length):
    (path := tmp_path / "a.yaml").write_text(f"prompt: Hi\nspeculative_config: {block}")
    spec = make_spec(read_run_file(path))
    in_python = RunSpec(prompt="Hi", speculative_config=yaml.safe_load(block))
    # `run` works out what was left to a server from the fields that were given.
    assert spec == make_spec(_given(in_python))
    assert spec.speculation.draft_length(checkpoint_heads=2) == length


def test_both_spellings_and_a_whole_options_file():
    relaxed = {
        "use_relaxed_acceptance_for_thinking": True,
        "relaxed_topk": 10,
        "relaxed_delta": 0.6,
    }
    expected = Speculation(
        draft="mtp", suffix_threshold=5, relaxed=True, relaxed_topk=10, relaxed_delta=0.6
    )
    for suffix in ({"sa_config": {"threshold": 5}}, {"use_sa_spec": True, "sa_spec_threshold": 5}):
        assert RunSpec(speculative_config=relaxed | suffix).speculation == expected
    block = {"decoding_type": "Draft_Target", "speculative_model_dir": "a/b"}
    spec = RunSpec(speculative_config=block, kv_cache_config={}, backend="pytorch")
    assert (spec.speculation.draft, spec.ignored) == ("a/b", ("kv_cache_config", "backend"))
    for block, message in (
        ({"decoding_type": "Eagle3"}, "not supported"),
        ({"max_draft": 1}, "max_draft"),
    ):
        with pytest.raises(DecodescopeError, match=message):
            make_spec({"prompt": "", "speculative_config": block})


def test_tensorrts_other_keys_are_named_and_a_misspelling_is_refused(run):
    block = {"decoding_type": "NGram", "max_draft_len": 2, "max_total_draft_tokens": 2}
    assert (
        "max_total_draft_tokens, moe_config"
        in run(speculative_config=block, moe_config={}).info.notes[0]
    )
    assert (
        "here: max_input_len, sampler_type"
        in run(max_input_len=9, sampler_type="auto").info.notes[0]
    )
    tuning = dict.fromkeys(("allow_advanced_sampling", "use_rejection_sampling"), True)
    assert set(tuning) < set(RunSpec(speculative_config=block | tuning).speculation.ignored)
    assert RunSpec(kv_cache_config={"dtype": "fp8"}).ignored == ("kv_cache_config",)
    with pytest.raises(DecodescopeError, match="speculativ_config"):
        make_spec({"prompt": "", "speculativ_config": block})


def test_an_explicit_zero_on_the_command_line_still_gives_statistics(cli, tiny_model, tmp_path):
    (tmp_path / "a.yaml").write_text("speculative_config: {decoding_type: NGram, max_draft_len: 3}")
    words = (
        "--config",
        "a.yaml",
        "--model",
        tiny_model,
        "--prompt",
        "aaaa",
        "--max-tokens",
        6,
        "--json",
    )
    ran = cli("run", "-o", "a.h5", "--max-draft-len", 0, *words)
    figures = json.loads(ran.stdout)["speculation"]
    assert (figures["draft_length"], figures["rounds"], figures["drafted"]) == (0, 5, 0)
    assert (figures["acceptance_rate"], figures["acceptance_length"], figures["per_position"]) == (
        None,
        1,
        [],
    )


def test_statistics_count_the_drafts_really_made(tmp_path):
    figures = session_report(session := paper_speculation())["speculation"]
    assert (figures["acceptance_rate"], figures["acceptance_length"], figures["payoff"]) == (
        0.6,
        2,
        None,
    )
    assert figures["per_position"] == pytest.approx([2 / 3, 1 / 3, 0, 0])
    assert (figures["histogram"], figures["per_request"]["drafted"]["p95"]) == ([1, 1, 1, 0, 0], 5)
    export_result(session, path := tmp_path / "a.csv", "rounds")
    assert [row["draft_text"] for row in csv.DictReader(path.read_text().splitlines())] == [
        "aaaa",
        "a",
        "",
    ]


def test_the_payoff_on_paper():
    paid = payoff(session := paper_speculation([10] * 6))
    assert paid[:5] == pytest.approx((10, 7.5, 4 / 3, 1.5, 0.3))
    # A draft costs 0.3 of a step. At length 2 a round has 1 draft on average, and gives 2 tokens.
    assert paid.predicted[:5] == pytest.approx([1, (5 / 3) / 1.2, 2 / 1.3, 2 / 1.4, 4 / 3])
    assert (paid.best_draft_length, lengths_to_check(session)) == (2, [1, 2, 3, 4])


def test_a_draft_that_ends_the_output_brings_no_further_token():
    session = paper_speculation([10] * 6)
    session.tables["rounds"][-1]["drafted"] = session.tables["rounds"][-1]["accepted"] = 1
    paid = payoff(session)
    assert paid.predicted[4] == pytest.approx(paid.speedup) == 4 / 3
    # Of 6 drafts, 2.5 must be accepted for 4.5 tokens: the worth of three rounds.
    assert paid.break_even_rate == pytest.approx(2.5 / 6)


def test_the_tpot_of_a_range_leaves_out_all_of_its_first_round():
    assert latencies(paper_speculation().between(1, 3)).tpot_ms == pytest.approx([30 / 3])
    assert np.isnan(latencies(paper_speculation().between(1, 1)).tpot_ms).all()


def test_the_baseline_decodes_the_same_tokens_without_drafts(run):
    grammar = {"format": "regex", "text": "[de]{20}"}
    session = run(
        prompts=["a", "b", "c"], batch_size=2, grammar=grammar, speculation={"draft": "ngram"}
    )
    assert session.tables["plain_steps"]["batch"].sum() == len(session.tokens) - 3
    assert payoff(session).speedup > 0 and session.tables["rounds"]["accepted"].sum() > 0
    assert {"draft", "verify", "rollback", "grammar_rollback"} <= set(
        session_report(session)["stages"]
    )
