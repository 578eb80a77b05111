"""The judge against numpy's perfect sampler."""

import numpy as np
import pytest
from scipy import stats

from decodescope.sampling.samplers import SamplingParams, rule_of
from decodescope.sampling.stages import ChainParams, History
from decodescope.studies.sampler_check.judging import noise
from decodescope.studies.sampler_check.judging.judge import Judge
from reference_chain import probabilities

RANDOM = np.random.default_rng(0)
FILE = "a.py:f"


def judged(logits, counts, params=SamplingParams(), ties=None):  # noqa: B008
    judge = Judge(np.float32(logits), params, rule_of(FILE, ties=ties), row_count=1)
    return judge.row("", np.array(counts))


@pytest.mark.parametrize(
    ("counts", "passes_under"),
    [
        ([5000, 5000, 0], {"kept", "either", "exact"}),
        ([10_000, 0, 0], {"exact", "either"}),
        ([0, 10_000, 0], {"exact", "either"}),
        ([9999, 0, 1], set()),
    ],
)
def test_ties_at_top_k(counts, passes_under):
    rules = ("kept", "exact", "either")
    assert {
        rule
        for rule in rules
        if not judged([3, 3, 1], counts, SamplingParams(top_k=1), rule).failures
    } == passes_under


@pytest.mark.parametrize(
    "kept", [[2 / 3, 1 / 3, 0, 0], [4 / 7, 2 / 7, 1 / 7, 0], [4 / 7, 2 / 7, 0, 1 / 7]]
)
def test_rounding_at_a_cut_off_may_go_either_way(kept):
    counts = RANDOM.multinomial(500_000, kept)
    assert not judged(
        np.log([0.5, 0.25, 0.125, 0.125]), counts, SamplingParams(top_p=0.75)
    ).failures


def test_among_open_tokens_none_may_take_more_than_its_share():
    assert judged(np.zeros(100), [5000] + [0] * 99, SamplingParams(top_k=10)).failures == ["token"]


def test_a_perfect_sampler_passes_on_a_flat_row_of_150_000():
    row = judged(np.zeros(152_064), RANDOM.multinomial(500_000, np.full(152_064, 1 / 152_064)))
    assert row.tvd == pytest.approx(0.221, abs=0.002) and row.tvd < row.tvd_limit < 0.23
    assert not row.failures and row.detectable_tvd < 0.05


def test_the_errors_equal_those_on_paper():
    row = judged(np.log([0.5, 0.3, 0.2]), [450, 300, 250])
    assert (row.tvd, row.max_absolute_error, row.max_relative_error) == pytest.approx(
        (0.05, 0.05, 0.25)
    )


def test_the_mean_of_the_tvd_limit_equals_a_sum_over_the_binomial():
    counts = np.arange(41)
    mean = stats.binom.pmf(counts, 40, 0.3) @ np.abs(counts / 40 - 0.3)
    assert noise.tvd_limit(np.array([0.3, 0.7]), 40, chance=1) == pytest.approx(mean)


def test_an_error_of_the_stated_size_is_caught_nine_times_in_ten():
    p, draws = np.full(50, 0.02), 20_000
    size = judged(np.log(p), RANDOM.multinomial(draws, p)).detectable_tvd
    wrong = p * (1 + 2 * size * np.resize([1, -1], 50))
    caught = [
        bool(judged(np.log(p), RANDOM.multinomial(draws, wrong)).failures) for _ in range(300)
    ]
    assert 0.83 < np.mean(caught) < 0.97


def test_the_noise_band_equals_the_one_on_paper():
    """Of ten fair coins, 1 in 1,024 throws has no heads, and 11 have one at most."""
    low, high = noise.band(np.array([0, 0.5, 1]), 10, chance=0.005)
    assert (low.tolist(), high.tolist()) == ([0, 0.1, 1], [0, 0.9, 1])


def test_greedy_may_take_either_tied_token_but_must_repeat():
    greedy = SamplingParams(temperature=0)
    assert not judged([3, 3, 1], [1000, 0, 0], greedy).failures
    assert not judged([3, 3, 1], [0, 1000, 0], greedy).failures
    wavering = judged([3, 3, 1], [999, 1, 0], greedy)
    assert (wavering.failures, wavering.p_value) == (["repeat"], 0)


@pytest.mark.parametrize(("top_p", "applied"), [(0.995, 1), (0.9995, 1), (0.9, 0.902)])
def test_a_wide_row_does_not_excuse_a_wider_nucleus(top_p, applied):
    logits = np.float32(3 * np.random.default_rng(1).normal(size=250_000))

    def failures(share):
        p = probabilities(logits, ChainParams(top_p=share), ("top_p",), History())
        counts = np.random.default_rng(2).multinomial(50_000, p)
        return judged(logits, counts, SamplingParams(top_p=top_p)).failures

    assert not failures(top_p) and "support" in failures(applied)


@pytest.mark.parametrize(("heads", "fails"), [(5245, False), (5258, True)])
def test_the_tvd_test_fails_just_past_its_limit(heads, fails):
    """The mean is √(1 ÷ 2πn), and McDiarmid adds √(ln(8,000) ÷ 2n)."""
    row = judged([0, 0], [heads, 10_000 - heads])
    assert row.tvd_limit == pytest.approx(0.00399 + 0.02120, abs=1e-5)
    assert ("tvd" in row.failures) == fails


def test_the_tvd_counts_strays_and_can_be_held_to_a_fixed_limit():
    judge = Judge(np.float32([0, -np.inf]), SamplingParams(), rule_of(FILE), row_count=1)
    assert judge.row("", np.array([900, 100])).tvd == pytest.approx(0.1)
    assert "max_tvd" in judge.row("", np.array([900, 100]), max_tvd=0.09).failures
    assert "max_tvd" not in judge.row("", np.array([900, 100]), max_tvd=0.11).failures


def test_the_rows_of_a_run_share_the_chance_of_a_false_alarm():
    def failures(row_count):
        judge = Judge(np.float32([0, 0]), SamplingParams(), rule_of(FILE), row_count)
        return judge.row("", np.array([5220, 4780])).failures

    assert failures(1) and not failures(100)


def test_a_slight_tilt_of_a_wide_row_adds_up():
    assert judged(np.zeros(1000), [103] * 500 + [97] * 500).failures == ["fit"]


def test_an_error_that_alternates_among_many_rare_tokens_is_caught():
    assert "fit" in judged(np.zeros(10_000), [8, 2] * 5000).failures


@pytest.mark.parametrize("count", [45, 165])
def test_one_token_among_many_may_be_neither_too_rare_nor_too_common(count):
    assert judged(np.zeros(1000), [count] + [100] * 999).failures == ["token"]


@pytest.mark.parametrize(("each", "fails"), [(0, True), (100, False), (120, True)])
def test_open_tokens_together_must_get_their_share(each, fails):
    """Top-k keeps 10 of the 50 that tie, and so gives them half of the draws."""
    logits = np.log([10] + [1] * 50)
    row = judged(logits, [10_000 - 50 * each] + [each] * 50, SamplingParams(top_k=11), "exact")
    assert ("fit" in row.failures) == fails
