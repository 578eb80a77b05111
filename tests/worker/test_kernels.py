"""The host's kernels against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from decodescope.sampling.reference import ranking, stage_counts, weights
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplerRule
from decodescope.session.records import partial_rows
from decodescope.worker.kernels.probe import end_probability, probe
from decodescope.worker.kernels.sampler import NO_TOKEN, apply_masks, distribution, pick
from decodescope.worker.sampling.ours import kernel_settings
from logit_rows import PARAMS, rows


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
