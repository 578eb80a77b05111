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
