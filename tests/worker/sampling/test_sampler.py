import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from decodescope.sampling.order import full_order
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams, why_sampler_missing
from decodescope.sampling.stages import ChainParams, History
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.host_chain import adjusted_row
from decodescope.worker.sampling.stage import penalised_on_device
from own_files import FAULTY_SAMPLERS


def sample(logits, rows=1, **options):
    generator = torch.Generator().manual_seed(0)
    return ours.sample(
        logits.float().expand(rows, -1), SamplingParams(**options), generator, SAMPLER_STAGES
    )


def probabilities(logits, **options):
    _, actual = ours.draw(
        logits.float().view(1, -1), [SamplingParams(**options)], SAMPLER_STAGES, [0]
    )
    return actual.dense(logits.shape[-1])


def log(*values):
    return torch.tensor(values).log()


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        (log(0.5, 0.3, 0.15, 0.05), {"top_p": 0.6}, [0.625, 0.375, 0, 0]),
        (log(0.5, 0.25, 0.13, 0.12), {"top_p": 1}, [0.5, 0.25, 0.13, 0.12]),
        (log(0.5, 0.25, 0.125, 0.125), {"top_p": 0.7}, [2 / 3, 1 / 3, 0, 0]),
        (torch.tensor([0, 1, 4, 2], dtype=torch.bfloat16), {"top_p": 1e-4}, [0, 0, 1, 0]),
        (torch.tensor([3.0, 3, 1]), {"top_k": 1}, [1, 0, 0]),
        (torch.tensor([2, 12, 1], dtype=torch.float16), {"temperature": 1e-4}, [0, 1, 0]),
        (log(0, 1, 0, 0), {"top_k": 2**30}, [0, 1, 0, 0]),
        (log(0.4, 0.3, 0.2, 0.1), {"top_k": 2, "top_p": 0.5}, [1, 0, 0, 0]),
        (log(0.4, 0.3, 0.2, 0.1), {"temperature": 0.5, "top_p": 0.8}, [0.64, 0.36, 0, 0]),
        (log(0.4, 0.3, 0.2, 0.1), {"top_p": 0.75, "min_p": 0.3}, [4 / 9, 3 / 9, 2 / 9, 0]),
    ],
)
def test_draws_follow_the_distribution_worked_out_on_paper(logits, options, expected):
    draws = 40_000
    assert probabilities(logits, **options)[0].tolist() == pytest.approx(expected, abs=1e-6)
    counts = sample(logits, draws, **options).bincount(minlength=len(expected)).tolist()
    for count, probability in zip(counts, expected, strict=True):
        five_sigma = 5 * math.sqrt(draws * probability * (1 - probability))
        assert abs(count - draws * probability) <= five_sigma


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 2, "top_p": 0.5}]
)
@pytest.mark.parametrize("logits", [[-math.inf] * 3, [1, math.nan, 2], [1, math.inf, 2]])
@pytest.mark.parametrize("padding", [0, 5000])
def test_broken_logits_give_no_token(logits, options, padding):
    assert sample(torch.tensor(logits + [-math.inf] * padding), **options).tolist() == [NO_TOKEN]


@settings(derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    width=st.sampled_from([300, 5000]),
    temperature=st.floats(0.2, 2),
    top_k=st.just(0) | st.integers(1, 400),
    top_p=st.floats(0.05, 0.99),
    min_p=st.floats(0, 0.5),
)
def test_distribution_equals_that_of_transformers(seed, width, temperature, top_k, top_p, min_p):
    logits = 3 * torch.randn(1, width, generator=torch.Generator().manual_seed(seed))
    scores = transformers.TemperatureLogitsWarper(temperature)(None, logits.double())
    scores = transformers.TopKLogitsWarper(top_k or width)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    actual = probabilities(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    torch.testing.assert_close(actual, scores.softmax(-1).float())


def test_penalty_divides_positive_logits_and_multiplies_negative_ones_once():
    logits, params = torch.tensor([[2.0, -2, 2]]), ChainParams(repetition_penalty=2)
    history = History(np.array([0, 1, 0]))
    position = SimpleNamespace(request=SimpleNamespace(chain_params=params), history=history)
    assert penalised_on_device(logits, [position]).tolist() == [[1, -4, 2]]
    row = adjusted_row(logits[0].numpy(), params, history, full_order(None), {})
    assert row.tolist() == [1, -4, 2]


def test_a_wide_nucleus_keeps_at_least_the_likeliest_token():
    logits = torch.zeros(5000)
    logits[7] = 1
    assert probabilities(logits, top_p=1e-30).nonzero().tolist() == [[0, 7]]


@pytest.mark.parametrize("sampler", ["transformers", "llama.cpp", f"{FAULTY_SAMPLERS}:in_place"])
def test_other_samplers_run_under_a_grammar(run, sampler):
    if missing := why_sampler_missing(sampler):
        pytest.skip(missing)
    common = {"grammar": {"format": "regex", "text": "[d-j]{12}"}, "batch_size": 2}
    greedy = run(sampling={"temperature": 0}, **common)
    other = run(sampling={"sampler": sampler, "top_k": 1}, **common)
    assert other.tokens["id"].tolist() == greedy.tokens["id"].tolist()
    assert other.probes["logprob"].tolist() == greedy.probes["logprob"].tolist()
    # It gives only a token, so what it drew from is not claimed.
    assert np.isnan(other.probes["final_probability"]).all()
    first, again = (run(sampling={"sampler": sampler, "seed": 3}, **common) for _ in range(2))
    assert (
        first.tokens["id"].tolist() == again.tokens["id"].tolist() != greedy.tokens["id"].tolist()
    )


def test_a_sampler_that_returns_no_legal_id_fails_the_run(run):
    session = run(sampling={"sampler": f"{FAULTY_SAMPLERS}:out_of_range"})
    assert session.outcome.status == "failed" and "out of range" in session.outcome.message
