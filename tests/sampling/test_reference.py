"""The sampler's float64 reference, against transformers and against paper."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from decodescope.sampling.reference import ranking, stage_counts
from decodescope.sampling.samplers import SamplingParams, rule_of
from properties import seeded


@settings(seeded, max_examples=200)
@given(
    st.integers(0, 2**32),
    st.integers(2, 60),
    st.floats(0.1, 3),
    st.integers(0, 70),
    st.floats(0.01, 1),
    st.floats(0, 0.9),
)
def test_the_reference_keeps_what_transformers_keeps(seed, width, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 2, width)
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits)[None])
    for warper, value, off in (
        (transformers.TopKLogitsWarper, top_k, 0),
        (transformers.TopPLogitsWarper, top_p, 1),
        (transformers.MinPLogitsWarper, min_p, 0),
    ):
        scores = scores if value == off else warper(value)(None, scores)
    order, ranked = ranking(logits)
    counts = stage_counts(
        ranked, SamplingParams(temperature, top_k, top_p, min_p), rule_of("transformers")
    )
    assert set(order[: min(counts.values())]) == set(np.flatnonzero(scores[0].isfinite().numpy()))


@pytest.mark.parametrize(
    ("params", "order", "left"),
    [
        (SamplingParams(top_k=2, top_p=0.5), "transformers", 1),
        (SamplingParams(top_k=2, top_p=0.5), "temperature top-p top-k min-p", 2),
        (SamplingParams(0.5, top_p=0.8), "transformers", 2),
        (SamplingParams(0.5, top_p=0.8), "llama.cpp", 3),
        (SamplingParams(top_p=0.75, min_p=0.3), "transformers", 3),
        (SamplingParams(top_p=0.75, min_p=0.3), "vllm", 2),
    ],
)
def test_the_order_of_stages_matters(params, order, left):
    ranked = ranking(np.log([0.1, 0.4, 0.2, 0.3]))[1]
    assert min(stage_counts(ranked, params, rule_of("a.py:f", order)).values()) == left


def nucleus_bounds(ranked, top_p):
    params, rule = SamplingParams(top_p=top_p), rule_of("a.py:f")
    return [stage_counts(ranked, params, rule, slack)["top_p"] for slack in (-1, 1)]


@pytest.mark.parametrize(("off_by", "bounds"), [(-5e-6, [1, 1]), (0, [1, 2]), (5e-6, [2, 2])])
def test_on_a_short_row_top_p_is_open_only_within_a_few_millionths(off_by, bounds):
    assert nucleus_bounds(np.log([0.6, 0.3, 0.1]), 0.6 + off_by) == bounds


@pytest.mark.parametrize(
    ("ranked", "most_error"),
    [
        (np.sort(np.random.default_rng(0).normal(size=250_000))[::-1], 3e-4),
        (-1.5 * np.log(np.arange(1, 250_000)), 2.1e-3),
    ],
)
def test_on_a_wide_row_top_p_allows_for_float32_sums_and_little_more(ranked, most_error):
    fewest, most = nucleus_bounds(ranked, 0.99)
    exact = np.exp(ranked).cumsum() / np.exp(ranked).sum()
    assert exact[[fewest - 1, most - 1]] == pytest.approx(0.99, abs=most_error)
    weights = np.exp(ranked, dtype=np.float32)
    for total in (weights.sum(), weights.cumsum()[-1], weights[::-1].cumsum()[-1]):
        assert fewest <= 1 + (weights / total).cumsum().searchsorted(0.99) <= most


def test_a_tail_that_float32_loses_whole_moves_top_p_only_so_far():
    ranked = np.log([0.5, 0.496, *np.linspace(1.5e-8, 0.5e-8, 400_000)])
    assert nucleus_bounds(ranked, 0.5015) == [1, 2]
    assert nucleus_bounds(ranked, 0.5025) == [2, 2]
    assert nucleus_bounds(ranked, 0.4995) == [1, 1]


def test_a_wide_row_whose_sums_happen_to_be_exact_still_allows_for_another_order():
    # Multiples of 2⁻¹⁷ add up exactly in float32.
    assert nucleus_bounds(np.zeros(2**17), 0.5)[0] < 2**16 - 5


@pytest.mark.parametrize(
    ("top", "off_by", "bounds"),
    [(0, -2e-5, [1, 1]), (0, 2e-6, [1, 2]), (0, 2e-5, [2, 2]), (1000, 1e-4, [1, 2])],
)
def test_min_p_is_open_only_within_the_rounding_of_its_logits(top, off_by, bounds):
    ranked, params = top + np.array([0, np.log(0.5) + off_by]), SamplingParams(min_p=0.5)
    counts = [stage_counts(ranked, params, rule_of("a.py:f"), slack)["min_p"] for slack in (-1, 1)]
    assert counts == bounds
