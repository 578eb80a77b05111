"""The judge against numpy's perfect sampler."""

import numpy as np
import pytest
from scipy import stats

from decodescope.sampling.samplers import SamplingParams, rule_of
from decodescope.studies.sampler_check.judging import noise
from decodescope.studies.sampler_check.judging.judge import Judge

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
