"""The host's kernels against float64, and the GPU's torch versions against the kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from decodescope.sampling.reference import ranking, stage_counts, weights
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplerRule, SamplingParams
from decodescope.session.records import partial_rows
from decodescope.worker.kernels.probe import end_probability, probe
from decodescope.worker.kernels.sampler import NO_TOKEN, apply_masks, distribution, pick
from decodescope.worker.sampling.on_host import kernel_settings
from in_process import run_here

PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1, 1e-30, 100]) | st.floats(0.1, 3),
    top_k=st.sampled_from([0, 1, 2**30]) | st.integers(1, 900),
    top_p=st.sampled_from([1, 1e-9]) | st.floats(0.05, 0.999),
    min_p=st.sampled_from([0, 1]) | st.floats(1e-6, 0.9),
)


@st.composite
def rows(draw):
    """Logits with ties and holes, and a mask that allows at least one of the rest."""
    random = np.random.default_rng(draw(st.integers(0, 10_000)))
    width = draw(st.sampled_from([1, 7, 64, 65, 1000, 5003]))
    logits = draw(st.sampled_from([0, 0.1, 3, 60])) * random.standard_normal(width)
    logits = (logits.round() if draw(st.booleans()) else logits) + draw(
        st.sampled_from([0, -300, 40])
    )
    logits[1:][random.random(width - 1) < draw(st.sampled_from([0, 0.3, 1]))] = -np.inf
    allowed = random.random(width) < draw(st.sampled_from([0, 0.02, 0.7, 1]))
    allowed[0] = True
    order = random.permutation(width)
    return logits[order].astype(np.float32), allowed[order]


def masked_by_kernel(logits, allowed):
    flags, masked = apply_masks(logits[None], np.packbits(allowed, bitorder="little")[None])
    return flags[0], masked[0]


def dense(width, ids, own_weights, total):
    probabilities = np.zeros(width)
    probabilities[ids if len(ids) else slice(None)] = own_weights.astype(float) / total
    return probabilities


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    rows(), PARAMS, st.permutations(SAMPLER_STAGES).map(tuple), st.floats(0, 1, exclude_max=True)
)
def test_the_sampler_keeps_and_draws_what_the_reference_does(row, params, order, uniform):
    flags, masked = masked_by_kernel(*row)
    assert (
        flags.tolist() == row[1].tolist()
        and masked.tolist() == np.where(row[1], row[0], -np.inf).tolist()
    )
    ids, own_weights, total = drawn_from = distribution(masked, kernel_settings(params, order))
    tokens, ranked = ranking(masked)
    fewest, most = (
        min(stage_counts(ranked, params, SamplerRule(order, "exact"), slack).values())
        for slack in (-1, 1)
    )
    count = len(ids) or len(ranked)
    assert fewest <= count <= most and (not len(ids) or set(ids) == set(tokens[:count]))
    expected = np.zeros(len(masked))
    expected[tokens[:count]] = weights(ranked[:count], params.temperature)
    np.testing.assert_allclose(
        dense(len(masked), *drawn_from), expected / expected.sum(), rtol=3e-5, atol=1e-30
    )
    token = pick(*drawn_from, uniform)
    place = ids.tolist().index(token) if len(ids) else token
    ends = own_weights.astype(float).cumsum() / total
    assert (
        own_weights[place] > 0
        and ends[place] - own_weights[place] / total - 1e-7 <= uniform <= ends[place] + 1e-9
    )


@settings(max_examples=300, deadline=None, derandomize=True)
@given(rows(), PARAMS)
def test_the_probe_agrees_with_float64(row, params):
    (logits, allowed), (flags, masked) = row, masked_by_kernel(*row)
    drawn_from = distribution(masked, kernel_settings(params, SAMPLER_STAGES))
    (figures,), (lists,) = tables = [partial_rows(table) for table in ("probes", "distributions")]
    probe(logits, masked, flags, chosen := pick(*drawn_from, 0.6), *drawn_from, *tables, 0)

    logprobs, final = logits - logsumexp(logits.astype(float)), dense(len(logits), *drawn_from)
    finite, best = logprobs[logprobs > -np.inf], logits.argmax()
    expected = {
        "logprob": logprobs[chosen],
        "final_probability": final[chosen],
        "entropy": -np.exp(finite) @ finite / np.log(2),
        "allowed_logprob": logsumexp(logprobs[allowed]),
        "best_logprob": logprobs[best],
        "best_allowed_logprob": logprobs[allowed].max(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert figures["rank"] == 1 + (logits > logits[chosen]).sum()
    assert (figures["allowed_count"], figures["kept_count"]) == (allowed.sum(), (final > 0).sum())
    assert figures["wanted_id"] == (-1 if allowed[best] else best)
    for ids, scores in zip(lists["candidate_id"], (logits, masked, final), strict=True):
        top = np.sort(scores[scores > (0 if scores is final else -np.inf)])[::-1][:10]
        assert scores[ids[: len(top)]].tolist() == top.tolist() and len(
            set(ids[: len(top)])
        ) == len(top)
    ids = lists["candidate_id"]
    assert lists["candidate_allowed"].tolist() == allowed[ids].tolist()
    assert lists["candidate_final_probability"] == pytest.approx(final[ids], rel=1e-5, abs=1e-30)
    assert lists["candidate_logprob"] == pytest.approx(logprobs[ids], rel=1e-5, abs=1e-5)
    # Four bins to a power of ten. A token at an edge may fall on either side.
    places, edges = logprobs / np.log(10) * 4 + 64, np.arange(1, 64)[:, None]
    for name, among in (("histogram", slice(None)), ("allowed_histogram", allowed)):
        below = lists[name].cumsum()
        assert below[-1] == len(places[among])
        assert ((places[among] < edges - 1e-3).sum(1) <= below[:-1]).all()
        assert (below[:-1] <= (places[among] < edges + 1e-3).sum(1)).all()
    probability, is_likeliest = end_probability(logits, np.array([chosen]))
    assert probability == pytest.approx(np.exp(logprobs[chosen]), rel=1e-4, abs=1e-30)
    assert is_likeliest == (logits[chosen] == logits.max())


@given(rows(), PARAMS, st.sampled_from([np.nan, -np.nan, np.inf]), st.integers(0, 10**6))
@settings(deadline=None, derandomize=True)
def test_nan_or_infinity_anywhere_gives_no_token_even_under_the_mask(row, params, poison, place):
    row[0][place % len(row[0])] = poison
    _, masked = masked_by_kernel(*row)
    assert pick(*distribution(masked, kernel_settings(params, SAMPLER_STAGES)), 0.5) == NO_TOKEN


@pytest.mark.parametrize(
    "more",
    [
        {"sampling": {"temperature": 0}, "min_tokens": 9},
        {"sampling": {"top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}},
        {"sampling": {"top_k": 30, "typical_p": 0.9, "dry_multiplier": 1, "presence_penalty": 1}},
        {
            "sampling": {"top_k": 9},
            "grammar": {"format": "regex", "text": "[a-p]{20}"},
            "speculation": {"draft": "ngram"},
        },
        {
            "prompts": [
                {"text": "a", "settings": {"sampling.top_k": count}} for count in (3, 0, 3)
            ],
            "batch_size": 3,
        },
    ],
)
def test_a_run_through_torch_records_what_the_kernels_do(tiny_spec, monkeypatch, more):
    by_kernels = run_here(tiny_spec(**more))
    monkeypatch.setattr("decodescope.worker.device.USES_KERNELS", False)
    by_torch = run_here(tiny_spec(**more))
    assert by_torch.tokens["id"].tolist() == by_kernels.tokens["id"].tolist()
    for table in ("probes", "suppressions"):
        for name in by_torch.tables[table].dtype.names:
            expected = by_kernels.tables[table][name]
            assert by_torch.tables[table][name] == pytest.approx(expected, abs=1e-4, nan_ok=True), (
                name
            )
