"""The Triton kernels against the host's, and against torch in float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.worker.device import synchronise
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.measure.probe import Probe
from decodescope.worker.models.transformers.runtimes.attention import (
    grouped_attention,
    in_place_of_eager,
    split_attention,
)
from decodescope.worker.models.transformers.runtimes.fusing import fused_layers
from decodescope.worker.models.transformers.runtimes.slot_cache import attention_mask
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.masks import masked_by
from families import make_family
from logit_rows import PARAMS, rows

# The interpreter takes as long for a few cases as a GPU for all.
CASES = settings(
    max_examples=600 if torch.cuda.is_available() else 60,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
WIDTHS = [1, 7, 65, 1000, 5003, 20_000, *[128_256] * torch.cuda.is_available()]


def drawn_and_probed(device, logits, allowed, params, order, uniform):
    logits = torch.from_numpy(logits[None]).to(device)
    masked = None
    if allowed is not None:
        bits = torch.from_numpy(np.packbits(allowed, bitorder="little")[None])
        masked = masked_by(logits, bits.to(device))
    scores = masked.logits if masked else logits
    if params is None:
        tokens, distribution = ours.greedy(scores), None
    else:
        tokens, distribution = ours.draw(scores, [params], order, [uniform])
    probe = Probe(logits, tokens, masked, distribution)
    synchronise(logits.device)
    dense = distribution and distribution.dense(logits.shape[1])[0].cpu().numpy()
    return tokens.item(), dense, probe.rows([0])


@CASES
@given(
    rows(WIDTHS),
    st.booleans(),
    PARAMS | PARAMS | PARAMS | st.none(),
    st.permutations(SAMPLER_STAGES).map(tuple),
    st.integers(0, 10**6).map(lambda seed: np.random.default_rng(seed).random()),
)
def test_the_gpu_draws_and_records_what_the_host_does(cuda, row, has_mask, params, order, uniform):
    case = row[0], row[1] if has_mask else None, params, order, uniform
    token, final, tables = drawn_and_probed(cuda, *case)
    expected_token, expected_final, expected = drawn_and_probed("cpu", *case)
    if params and (final > 0).tolist() != (expected_final > 0).tolist():
        # Top-p fell within rounding of a token's edge, so only the tokens there may differ.
        disputed = (final > 0) != (expected_final > 0)
        margin = np.maximum(final, expected_final)[disputed]
        assert params.top_p < 1 and (len(set(row[0][disputed])) == 1 or margin.sum() < 1e-5)
        return
    if params:
        np.testing.assert_allclose(final, expected_final, rtol=3e-5, atol=1e-30)
    if token != expected_token:
        # Among so many tokens, the uniform fell within rounding of the edge between two.
        assert 0 < final[token] < 1e-4 and 0 < final[expected_token] < 1e-4
        return
    for column in expected["probes"].dtype.names:
        assert tables["probes"][column] == pytest.approx(
            expected["probes"][column], rel=1e-5, abs=1e-4, nan_ok=True
        ), column
    lists, expected_lists = tables["distributions"][0], expected["distributions"][0]
    for column in ("candidate_id", "candidate_logprob", "candidate_allowed"):
        assert lists[column][:2] == pytest.approx(expected_lists[column][:2], rel=1e-5, abs=1e-4)
    # The host pads the sampler's list with tokens that have no chance, and the GPU with its last.
    kept = min(10, expected["probes"]["kept_count"][0])
    chances = lists["candidate_final_probability"], expected_lists["candidate_final_probability"]
    assert chances[0][:, :kept] == pytest.approx(chances[1][:, :kept], rel=3e-5, abs=1e-30)
    for column in ("histogram", "allowed_histogram"):
        moved = np.abs(lists[column].astype(int).cumsum() - expected_lists[column].cumsum())
        assert moved[-1] == 0 and moved.max() <= 3


@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("params", [None, SamplingParams(top_k=3), SamplingParams(top_p=0.5)])
def test_nan_or_infinity_gives_no_token_even_under_the_mask(cuda, poison, params):
    logits = np.array([1, poison, 2], np.float32)
    masked = masked_by(torch.from_numpy(logits[None]).to(cuda), torch.tensor([[5]]).byte().to(cuda))
    scores = masked.logits
    tokens = (
        ours.draw(scores, [params], SAMPLER_STAGES, [0.5])[0] if params else ours.greedy(scores)
    )
    assert tokens.tolist() == [NO_TOKEN]


def test_a_token_forced_on_broken_logits_has_no_figures(cuda):
    logits = torch.tensor([[1, np.nan, 2], [0, 0, -np.inf]]).to(cuda)
    probe = Probe(logits, torch.tensor([0, 1]).to(cuda), None, None)
    synchronise(cuda)
    assert probe.rows([0, 1])["probes"]["entropy"] == pytest.approx([np.nan, 1], nan_ok=True)


@pytest.mark.parametrize(
    ("heads", "key_heads", "sizes", "width", "length", "window"),
    [
        (4, 4, (8, 8), 1, 40, None),
        (6, 2, (24, 16), 7, 256, None),
        (4, 1, (64, 64), 2, 700, 90),
        (2, 1, (256, 256), 1, 520, None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_equals_torchs(cuda, heads, key_heads, sizes, width, length, window, dtype):
    if dtype == torch.bfloat16 and not torch.cuda.is_available():
        pytest.skip("Triton's interpreter has no bfloat16")
    torch.manual_seed(0)
    query = torch.randn(2, width, heads, sizes[0]).to(dtype).transpose(1, 2)
    keys, values = (torch.randn(2, key_heads, length + 8, size).to(dtype) for size in sizes)
    positions = torch.tensor([[3], [length - width]]) + torch.arange(width)
    mask = attention_mask(positions, torch.arange(length), window, dtype)
    exact = [each.double() for each in (query, keys[:, :, :length], values[:, :, :length], mask)]
    expected = scaled_dot_product_attention(*exact, scale=0.2, enable_gqa=True).transpose(1, 2)
    query, keys, values, mask = (each.to(cuda) for each in (query, keys, values, mask))
    for attention in (split_attention(positions.to(cuda)), grouped_attention):
        actual = attention(query, keys[:, :, :length], values[:, :, :length], mask, 0.2)
        error = (actual.cpu().double() - expected).norm() / expected.norm()
        assert error < max(1e-5, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@torch.no_grad()
def test_capped_scores_and_sinks_are_as_in_the_models_own_attention(cuda, family):
    layer = make_family(family).model.layers[0].self_attn
    eager = sys.modules[type(layer).__module__].eager_attention_forward
    query, keys, values = (3 * torch.randn(1, *shape, 8) for shape in ((4, 2), (2, 600), (2, 600)))
    positions, options = torch.tensor([[598, 599]]), {"softcap": 3.0}
    if family == "gpt_oss":
        options = {"s_aux": layer.sinks.copy_(torch.tensor([-5, 5, 15, 25])).to(cuda)}
    inputs = query, keys, values, attention_mask(positions, torch.arange(600), None, torch.float32)
    expected, _ = eager(layer, *inputs, scaling=0.3, **options)
    options["slot_attention"] = split_attention(positions.to(cuda))
    inputs = [each.to(cuda) for each in inputs]
    actual, _ = in_place_of_eager(None)(layer, *inputs, scaling=0.3, **options)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("weights", [[0, 600], [1500, 1500]])
@torch.no_grad()
def test_large_weights_do_not_hide_that_gemma_adds_one(cuda, weights):
    model = make_family("gemma3_text").half()
    norm = model.model.norm
    norm.weight.copy_(torch.tensor(weights).repeat(len(norm.weight) // 2))
    expected = norm(states := torch.randn(64, len(norm.weight)).half())
    norm.weight = torch.nn.Parameter(norm.weight.to(cuda))
    with fused_layers(model):
        actual = norm(states.to(cuda)).cpu()
    assert (actual == expected).float().mean() > 0.95


@pytest.mark.simulated_cuda
def test_every_kernel_compiles_for_an_a100_and_an_h100():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, script, "80", "90"], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    kernels = "_apply_masks _attend _greedy _join _normalise _probe _rotate _sample"
    assert json.loads(done.stdout) == dict.fromkeys(["80", "90"], kernels.split())
