"""A check with no options, on samplers with faults that the usual settings do not show."""

import re

import numpy as np
import pytest

from decodescope.errors import DecodescopeError
from decodescope.results.kinds import read_result, write_result
from decodescope.studies.sampler_check.cases import make_case
from decodescope.studies.sampler_check.checks import CHECKS
from decodescope.studies.sampler_check.client import run_sampler_check
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.judging.independence import CLASSES, dependences
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.worker.sampling import host_chain
from decodescope.worker.studies.sampler_check import randomness
from verifying import verified

SUITE = built_in_cases({})


@pytest.fixture(autouse=True)
def fewer_calls(monkeypatch):
    monkeypatch.setattr(randomness, "_GRIDS", ((128, 16), (2, 2100)))


def of_checks(*names):
    """The first of the usual cases, and those of these checks."""
    return [SUITE[0], *(case for case in SUITE if case.check in names)]


def failed_checks(result):
    return {check.name for check in result["checks"] if check.verdict == "fail"}


def test_the_default_check_passes_our_sampler_and_is_saved(engine, tmp_path):
    result = run_sampler_check(engine, SamplerCheckSpec(device="cpu"), SUITE, "rows")
    assert result.verdict == "pass" and result.detectable_tvd <= 0.05
    assert {check.name: check.verdict for check in result.checks} == dict.fromkeys(CHECKS, "pass")
    write_result(result, tmp_path / "v.h5")
    assert read_result(tmp_path / "v.h5") == result


@pytest.mark.parametrize("sampler", ["by_gumbel", "by_rejection"])
def test_other_right_ways_to_draw_fail_no_check(sampler):
    assert not failed_checks(verified(sampler, SUITE, draws=2000))


@pytest.mark.parametrize(
    ("sampler", "check", "cause"),
    [
        ("never_greedy", "greedy", "temperature 0 is not greedy"),
        ("divides_by_zero", "greedy", "temperature 0 is not greedy"),
        ("greedy_only_alone", "mixed_greedy", "temperature 0 is not greedy beside rows .*"),
        ("nearly_greedy", "greedy", "temperature 0 is not greedy: it draws among tied tokens"),
        ("nearly_greedy_when_mixed", "mixed_greedy", ".* beside rows .*: it draws among tied .*"),
        ("first_rows_settings", "row_settings", "the first row's settings are used for all rows"),
        ("first_rows_top_k", "row_settings", "the first row's top-k is used for all rows"),
        ("largest_top_k", "row_settings", "the batch's largest top-k is used for all rows"),
        ("only_scalars", "row_settings", ".* where the rows' settings differ"),
        ("temperature_floor", "extremes", ".* under extreme settings"),
        ("top_k_past_the_vocabulary", "extremes", ".* under extreme settings"),
        ("temperature_twice", "extremes", "the temperature is applied twice"),
        ("overflows", "precision", ".* as when exp overflows"),
        ("batch_maximum", "precision", ".* depends on the other rows of its batch"),
        ("logits_in_float16", "precision", "the logits are rounded to float16"),
        ("all_in_bfloat16", "precision", "the logits are rounded to bfloat16"),
        ("uniforms_in_bfloat16", "precision", "the random numbers are rounded to bfloat16"),
        ("top_k_at_most_1024", "shapes", ".* on wide rows"),
        ("ids_in_16_bits", "shapes", ".* on wide rows"),
        ("squeezes", "shapes", ".* on a batch of one.*"),
        ("unseeded", "same_seed", "the same seed does not repeat"),
        ("seeded_once", "other_seed", "the seed is ignored.*"),
        ("one_uniform", "rows_independent", "the rows share one random number"),
        ("streams_of_1024", "rows_independent", "the random numbers repeat every 1,024 rows"),
        ("antithetic", "rows_independent", "the random numbers of the rows are not independent"),
        ("fixed_offsets", "rows_independent", "the random numbers .*are not independent"),
        ("seeded_each_call", "calls_independent", "each call uses the random numbers of .*"),
        ("advances_by_one", "calls_independent", "each call uses the random numbers of .*"),
        ("salted_by_the_batch", "neighbours", ".* depends on the other rows of its batch"),
    ],
)
def test_a_fault_fails_its_check_and_is_named(sampler, check, cause):
    result = verified(sampler, of_checks(check), draws=8000)
    assert result["verdict"] == "fail" and check in failed_checks(result)
    assert re.fullmatch(cause, result["cause"])


def test_two_faults_are_both_named():
    result = verified("never_greedy_and_no_min_p", of_checks("settings", "greedy"), draws=2000)
    assert result["cause"] == "temperature 0 is not greedy; min-p is ignored"


def test_skewed_random_numbers_are_not_called_a_wrong_temperature():
    result = verified("skewed_uniforms", draws=150_000)
    assert result["verdict"] == "fail" and result["cause"] is None


def test_dependent_draws_are_named_under_the_users_own_settings():
    result = verified("one_uniform", built_in_cases({"top_k": [5]}))
    assert result["cause"] == "the rows share one random number"


def test_faults_that_fit_alike_are_listed_and_none_is_the_cause():
    case = make_case(["a"], np.log([[0.5, 0.3, 0.2]]), {"top_k": [2]})
    result = verified("one_more_by_k", [case])
    assert result["cause"] is None
    assert result["possible_causes"] == (
        "top-k is ignored",
        "off by one: top-k keeps one token too many",
    )


@pytest.mark.parametrize("shares", [np.full(CLASSES, 1 / CLASSES), 0.5 ** np.r_[1:CLASSES, 7]])
def test_independent_draws_are_not_called_dependent_whatever_their_distribution(shares):
    random = np.random.default_rng(0)
    assert not any(dependences([random.choice(CLASSES, (64, 16), p=shares)]) for _ in range(100))


def test_a_penalty_that_forgets_the_history_fails(monkeypatch):
    monkeypatch.setitem(host_chain._STAGES, "penalties", lambda *_: None)
    result = verified("right", of_checks("penalties"), draws=8000)
    assert failed_checks(result) == {"penalties"} and "penalties" in result["cause"]


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("dry", {"dry_multiplier": 0.8}),
        ("typical_p", {"typical_p": 0.6, "temperature": 0.8}),
        ("top_n_sigma", {"top_n_sigma": 1.5}),
        ("xtc", {"xtc_probability": 0.5, "min_p": 0.05}),
    ],
)
def test_a_further_stage_passes_only_while_it_acts(monkeypatch, stage, settings):
    cases = built_in_cases({name: [value] for name, value in settings.items()})
    result = verified("decodescope", cases)
    row = result["rows"][0]
    assert result["verdict"] == "pass"
    assert settings.items() <= (row.params._asdict() | row.further_settings).items()
    monkeypatch.setitem(host_chain._STAGES, stage, lambda *_: None)
    assert verified("decodescope", cases)["verdict"] == "fail"


def test_a_stage_that_the_sampler_lacks_is_refused(engine):
    spec, cases = SamplerCheckSpec(sampler="transformers"), built_in_cases({"typical_p": [0.5]})
    with pytest.raises(DecodescopeError, match="Only the decodescope sampler has typical-p"):
        run_sampler_check(engine, spec, cases, "rows")
