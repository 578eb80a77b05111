import re
import threading

import numpy as np
import pytest
import torch

from decodescope.errors import DecodescopeError
from decodescope.results.kinds import read_result, write_result
from decodescope.sampling.samplers import ORDERS, SAMPLERS, why_sampler_missing
from decodescope.studies.sampler_check.cases import (
    file_case,
    make_case,
    session_case,
)
from decodescope.studies.sampler_check.client import run_sampler_check
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.suite import built_in_cases
from own_files import FAULTY_SAMPLERS
from verifying import USUAL, verified

WIDE = (2 * np.random.default_rng(0).normal(size=(3, 5000))).astype(np.float16)
EACH_ROW = {"top_k": [0, 3, 9, 5], "top_p": [0.8, 1, 0.9, 1], "temperature": [1, 0.5, 2, 1]}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_back_end_passes_under_its_own_rule(sampler, device):
    if why_sampler_missing(sampler) or (sampler == "flashinfer" and device != "cuda"):
        pytest.skip("it cannot run here")
    cases = [*built_in_cases({}), *built_in_cases(EACH_ROW), *built_in_cases({"temperature": [0]})]
    assert verified(sampler, cases, draws=10_000, device=device)["verdict"] == "pass"
    for settings in ({"top_p": [0.5]}, {"top_k": [40], "top_p": [0.9], "temperature": [0.7]}):
        result = verified(sampler, [make_case([""] * 3, WIDE, settings)], draws=600, device=device)
        assert result["verdict"] != "fail"


@pytest.mark.parametrize("order", [*ORDERS, "top-p, min-p, temperature, top-k"])
def test_our_sampler_follows_each_order(order):
    assert verified("decodescope", order=order)["verdict"] == "pass"


@pytest.mark.parametrize("sampler", ["right", "in_place"])
def test_a_right_file_passes_with_settings_for_each_row(sampler):
    result = verified(sampler, [*USUAL, *built_in_cases(EACH_ROW)])
    assert result["verdict"] == "pass" and {row.draws for row in result["rows"]} == {20_000}


@pytest.mark.parametrize(
    ("sampler", "draws", "cause"),
    [
        ("too_warm", 100_000, r"wrong temperature: about 1\.03 times"),
        ("one_more_by_k", 20_000, "top-k keeps one token too many"),
        ("no_min_p", 20_000, "min-p is ignored"),
        ("temperature_last", 20_000, "another order of stages.*llama.cpp"),
        ("leaky", 100_000, "leak: about 1 draw in (9|10|11),"),
    ],
)
def test_a_small_fault_fails_and_is_named(sampler, draws, cause):
    result = verified(sampler, draws=draws)
    assert result["verdict"] == "fail" and re.search(cause, result["cause"])
    worst = result["rows"][result["worst_row"]]
    assert worst.failures and (worst.over_drawn or worst.under_drawn)


def test_one_token_past_the_nucleus_is_named():
    case = make_case(["a"], np.log([[0.5, 0.3, 0.15, 0.05]]), {"top_p": [0.6]})
    result = verified("one_more_by_p", [case])
    (row,) = result["rows"]
    assert (row.valid_tokens, row.over_drawn[0].token_id) == (2, 2)
    assert row.tvd == pytest.approx(0.15 / 0.95, abs=0.01) == row.outside_support / row.draws
    assert "one token too many" in result["cause"]


def test_rows_are_never_pooled():
    case = make_case(["a", "b"], np.log([[0.6, 0.4], [0.4, 0.6]]), {})
    assert [row.tvd for row in verified("swaps_rows", [case])["rows"]] == pytest.approx(
        [0.2] * 2, abs=0.02
    )
    assert (
        verified("first_rows_top_k", built_in_cases({"top_k": [2, 9, 4, 3]}))["verdict"] == "fail"
    )


def test_too_few_draws_are_inconclusive_and_a_fixed_limit_is_an_extra_gate():
    assert verified("right", draws=200)["verdict"] == "inconclusive"
    assert verified("right", max_tvd=1e-4)["verdict"] == "fail"
    short = verified("right", draws=10**8, seconds=1e-9)
    assert (
        short["verdict"] == "inconclusive" and "only 1 of 100,000,000 samples" in short["message"]
    )


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("wrong_shape", r"shape \[4, 1\]"),
        ("out_of_range", "id 20, outside 0 to 19"),
        ("floats", "integers"),
        ("nothing", "NoneType"),
        ("raises", r"ZeroDivisionError.*line \d+ of faulty_samplers.py"),
        ("hangs", "within 1 s"),
        ("aborts", "died"),
    ],
)
def test_a_sampler_that_breaks_its_contract_fails(engine, sampler, message):
    spec = SamplerCheckSpec(
        sampler=f"{FAULTY_SAMPLERS}:{sampler}",
        device="cpu",
        call_seconds=1 if sampler == "hangs" else 30,
    )
    result = run_sampler_check(engine, spec, built_in_cases({}), "rows")
    assert result.verdict == "fail" and re.search(message, result.message)


def test_a_stopped_verification_is_judged_and_saved(engine, tmp_path):
    stop = threading.Event()

    def on_update(progress):
        if "samples per row" in progress.text:
            stop.set()

    result = run_sampler_check(
        engine,
        SamplerCheckSpec(draws=10**9),
        built_in_cases({"top_k": [3]}),
        "rows",
        stop=stop,
        on_update=on_update,
    )
    assert "as it was stopped" in result.message and result.verdict != "fail"
    write_result(result, tmp_path / "v.h5")
    assert read_result(tmp_path / "v.h5") == result


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((0, 4)), "empty batch"),
        (np.zeros((10_001, 2)), "limits are 10,000 rows"),
        ([[1, 2], [-np.inf, -np.inf]], "Row 1 .* empty mask"),
        ([[1, np.nan]], "Row 0 .* NaN"),
        ([[1, np.inf]], "infinity"),
        (np.zeros((1, 2, 2)), "should hold numbers"),
        (np.array([{}]), "not an array of numbers"),
    ],
)
def test_rows_that_cannot_be_tried(tmp_path, values, message):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(DecodescopeError, match=message):
        file_case(tmp_path / "a.npy", False, {})


def test_probabilities_and_one_dimension(tmp_path):
    np.save(tmp_path / "a.npy", [0, 0.25, 0.75])
    case = file_case(tmp_path / "a.npy", True, {"top_k": ["2"]})
    assert (
        np.exp(case.logits).tolist() == [pytest.approx([0, 0.25, 0.75])]
        and case.params[0].top_k == 2
    )


@pytest.mark.parametrize("strategy", ["mask-first", "sample-first"])
def test_a_sessions_rows_are_what_its_sampler_saw(run, strategy):
    grammar = {"format": "regex", "text": "[d-j]{20}", "strategy": strategy}
    session = run(
        grammar=grammar, sampling={"temperature": 0.8, "repetition_penalty": 1.5}, keep_logits=[7]
    )
    case = session_case(session, {})
    assert case.names == ["step 0", "step 4", "step 7", "step 16"]
    assert np.isfinite(case.logits).sum(1).tolist() == [7] * 4
    if strategy == "mask-first":
        final = (torch.tensor(case.logits[2]) / 0.8).softmax(-1)[session.tokens["id"][7]]
        assert final.item() == pytest.approx(session.probes["final_probability"][7], rel=1e-4)


def test_a_samplers_helper_is_read_again_once_it_is_edited(engine, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import my_helper\ndef sample(logits, **_):\n    return my_helper.pick(logits)"
    )
    spec = SamplerCheckSpec(sampler=f"{tmp_path / 'mine.py'}:sample", device="cpu", draws=1000)
    verdicts = []
    for pick in ("argmin", "argmax"):
        (tmp_path / "my_helper.py").write_text(f"def pick(logits):\n    return logits.{pick}(-1)")
        verdicts.append(
            run_sampler_check(engine, spec, built_in_cases({"temperature": [0]}), "rows").verdict
        )
    assert verdicts == ["fail", "pass"]


def test_a_fixed_limit_spares_the_spot_draws():
    assert verified("right", built_in_cases({}), max_tvd=0.1)["verdict"] == "pass"
