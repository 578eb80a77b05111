"""One rule for ties: the lower id comes first, and a stage that counts may cut among them."""

import numpy as np
import pytest
import torch

from decodescope.sampling.order import full_order
from decodescope.sampling.samplers import parse_order
from decodescope.sampling.stages import ChainParams, History, active_stages
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.host_chain import run_stages
from decodescope.worker.sampling.ours import HostDistribution
from reference_chain import probabilities

ON_PAPER = [
    ([1, 3, 3, 3], ChainParams(top_p=0.5), [1, 2]),
    ([0, 1, 0, 0], ChainParams(top_p=0.7), [0, 1, 2]),
    ([5, 5, 5, 5], ChainParams(top_p=0.5), [0, 1]),
    ([5, 5, 5, 5], ChainParams(top_p=1e-9), [0]),
    ([1, 3, 3, 3], ChainParams(top_k=2), [1, 2]),
    ([3, 3, 3, 3], ChainParams(top_k=3, top_p=0.5), [0, 1]),
    ([1, 3, 3, 3], ChainParams(min_p=1), [1, 2, 3]),
    ([1, 3, 3, 3], ChainParams(temperature=0), [1]),
    ([-1, -0.0, 0.0], ChainParams(temperature=0), [1]),
    ([-1, -0.0, 0.0], ChainParams(top_p=0.3), [1]),
    ([-1, -0.0, 0.0], ChainParams(min_p=1), [1, 2]),
]
FURTHER_ON_PAPER = [
    ([5, 5, 5, 5], ChainParams(typical_p=0.4), [0, 1]),
    ([0, 5, 5, 5], ChainParams(xtc_probability=1), [0, 3]),
    ([0, 5, 5, 5], ChainParams(mirostat=2, mirostat_tau=0.1), [1]),
    ([0, 5, 5, 5], ChainParams(mirostat=2, mirostat_tau=1), [1, 2, 3]),
]


def by_the_reference(logits, params, order=None):
    return np.flatnonzero(probabilities(logits, params, full_order(order), History())).tolist()


def stage_by_stage(logits, params, order=None):
    left = run_stages(logits, params, active_stages(params, full_order(order)), History(), {})
    return np.flatnonzero(HostDistribution([left.distribution()]).dense(len(logits))).tolist()


def fused(logits, params, device, order="transformers"):
    rows = torch.from_numpy(logits[None]).to(device)
    tokens, distribution = ours.draw(rows, [params.basic], parse_order(order), [0.999999])
    kept = np.flatnonzero(distribution.dense(len(logits)).cpu()).tolist()
    assert tokens.item() in kept
    return kept


@pytest.mark.parametrize(("logits", "params", "kept"), ON_PAPER + FURTHER_ON_PAPER)
def test_the_reference_and_each_stage_keep_the_same_ties(logits, params, kept):
    logits = np.float32(logits)
    assert by_the_reference(logits, params) == stage_by_stage(logits, params) == kept


@pytest.mark.parametrize(("logits", "params", "kept"), ON_PAPER)
def test_the_fused_kernels_keep_them_too(cuda, logits, params, kept):
    logits = np.float32(logits)
    assert fused(logits, params, "cpu") == fused(logits, params, cuda) == kept


@pytest.mark.parametrize("order", ["transformers", "vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize(
    "params",
    [
        ChainParams(0.8, top_p=0.83),
        ChainParams(1.3, top_p=0.61, min_p=0.01),
        ChainParams(0.8, top_k=300, top_p=0.37),
    ],
)
def test_all_agree_on_a_wide_row_of_few_values(cuda, params, order):
    logits = np.random.default_rng(0).standard_normal(1500, np.float32).round()
    kept = by_the_reference(logits, params, order)
    assert np.count_nonzero(logits >= logits[kept].min()) > len(kept)
    assert stage_by_stage(logits, params, order) == kept
    assert fused(logits, params, "cpu", order) == fused(logits, params, cuda, order) == kept
