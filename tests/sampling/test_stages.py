"""Each stage's reference against llama.cpp and transformers, and our sampler against that."""

import numpy as np
import pytest
import torch
import transformers

import tiny
from decodescope.sampling.filters import mirostat_mu, next_mu
from decodescope.sampling.order import LLAMA_CPP_ORDER, complete_order, full_order
from decodescope.sampling.params import parse_bias
from decodescope.sampling.stages import STAGES, ChainParams, History, active_stages
from decodescope.worker.sampling.host_chain import distribution, run_stages
from decodescope.worker.sampling.ours import HostDistribution
from reference_chain import probabilities

llama_cpp = pytest.importorskip("llama_cpp")
from ggufs import save_gguf  # noqa: E402
from llama_cpp_stages import Chain  # noqa: E402

UNORDERED = [stage for stage in STAGES if stage != "mirostat"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("stages") / "a.gguf"
    save_gguf(path, tiny.make_model())
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def random_case(random, model, stages):
    """Logits, parameters that turn on these stages, and a history with many repeats."""
    width = model.n_vocab()
    words = model.tokenize(b"abc:d", add_bos=False)
    tokens = random.choice(words, random.integers(1, 90), p=[0.4, 0.3, 0.2, 0.04, 0.06])
    tokens = np.concatenate([tokens, tokens[: random.integers(12)]])
    logits = random.normal(0, random.choice([1, 3]), width).astype(np.float32)
    logits[words] += 4
    values = {
        "logit_bias": ((words[0], random.normal()), (words[1], -np.inf), (9, 5.0), (9, 1.0)),
        "repetition_penalty": random.uniform(0.7, 2),
        "presence_penalty": random.uniform(-1, 2),
        "frequency_penalty": random.uniform(-0.1, 0.3),
        "repeat_last_n": [None, 1, 7, 64][random.integers(4)],
        "penalize_prompt": True,
        "penalize_prompt_repeats": True,
        "dry_multiplier": random.uniform(0.1, 2),
        "dry_base": [1.0, 1.3, 1.75][random.integers(3)],
        "dry_allowed_length": int(random.integers(1, 4)),
        "dry_penalty_last_n": [None, 3, 20][random.integers(3)],
        "dry_sequence_breakers": [(), (":",), ("cb", ":")][random.integers(3)],
        "top_n_sigma": random.uniform(0.5, 3),
        "top_k": int(random.integers(1, 80)),
        "top_p": random.uniform(0.3, 0.99),
        "min_p": random.uniform(0.001, 0.2),
        "typical_p": random.uniform(0.2, 0.99),
        "xtc_probability": 1.0,
        "xtc_threshold": random.uniform(0.01, 0.3),
        "temperature": [0, 0.5, 0.8, 1.7][random.integers(4)],
    }
    params = ChainParams(**{name: values[name] for one in stages for name in STAGES[one].settings})
    history = History(tokens, len(tokens) // 2, lambda token: model.detokenize([token]))
    return logits, params, history


def ours(logits, params, order, history):
    """It is the same whether or not the basic stages are fused."""
    arguments = logits, params, active_stages(params, order), history, {}
    parts = [distribution(*arguments), run_stages(*arguments).distribution()]
    fused, one_by_one = HostDistribution(parts).dense(len(logits)).numpy()
    assert_same(fused, one_by_one)
    return fused


def assert_same(actual, expected):
    assert np.array_equal(actual > 1e-30, expected > 1e-30)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-7)


def check_against_llama_cpp(model, random, stages):
    logits, params, history = random_case(random, model, stages)
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    chain = Chain(stages, params, vocabulary, len(logits), history.tokens)
    expected, untouched = chain.probabilities(logits), logits.copy()
    assert_same(probabilities(logits, params, stages, history), expected)
    assert_same(ours(logits, params, stages, history), expected)
    assert np.array_equal(logits, untouched)
    return not np.allclose(expected, probabilities(logits, ChainParams(), (), history), atol=1e-5)


@pytest.mark.parametrize("stage", UNORDERED)
def test_a_stage_equals_llama_cpps(model, stage):
    random = np.random.default_rng(0)
    had_an_effect = [check_against_llama_cpp(model, random, (stage,)) for _ in range(150)]
    assert sum(had_an_effect) > 30


@pytest.mark.parametrize("off", ["typical_p", "top_n_sigma"])
def test_llama_cpps_whole_chain(model, off):
    """Its top-n-sigma leaves tokens at −inf, on which its typical-p goes wrong."""
    stages = tuple(stage for stage in LLAMA_CPP_ORDER if stage not in (off, "mirostat"))
    random = np.random.default_rng(1)
    for _ in range(150):
        check_against_llama_cpp(model, random, stages)


def test_any_order_equals_llama_cpps_stages_one_after_another(model):
    """Each gets a fresh array, since a chain of its own can take a changed one for still sorted."""
    random, vocabulary = np.random.default_rng(2), llama_cpp.llama_model_get_vocab(model.model)
    for _ in range(200):
        order = tuple(random.permutation(UNORDERED)[: random.integers(2, 11)].tolist())
        logits, params, history = random_case(random, model, order)
        # Once tokens have been removed, it takes only the first of a token's biases.
        params = params._replace(logit_bias=params.logit_bias[2:3])
        left = logits
        for stage in order:
            left = Chain([stage], params, vocabulary, len(left), history.tokens).logits(left)
        expected = torch.tensor(left).softmax(-1).numpy()
        assert_same(probabilities(logits, params, order, history), expected)
        assert_same(ours(logits, params, order, history), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_follows_llama_cpps_over_many_tokens(version):
    random, history = np.random.default_rng(version), History()
    params = ChainParams(mirostat=version, mirostat_tau=3, mirostat_eta=0.2)
    chain, sizes = Chain(["mirostat"], params, None, 2000), set()
    for _ in range(60):
        logits = random.normal(0, 3, 2000).astype(np.float32)
        expected = chain.probabilities(logits)
        assert_same(final := probabilities(logits, params, ("mirostat",), history), expected)
        assert_same(ours(logits, params, ("mirostat",), history), expected)
        mu = next_mu(mirostat_mu(params, history), final[chain.drawn], params)
        history = history._replace(mirostat_mu=mu)
        sizes.add(np.count_nonzero(final))
    assert len(sizes) > 10


def test_on_wide_masked_rows_transformers_order_equals_transformers():
    random = np.random.default_rng(3)
    params = ChainParams(0.9, 0, 0.9, 0.001, repetition_penalty=1.3, typical_p=0.8)
    for _ in range(10):
        logits = random.normal(0, 3, 5000).astype(np.float32)
        logits[random.random(5000) < 0.5] = -np.inf
        history, scores = History(logits.argsort()[-40::3], 5), torch.tensor(logits)[None].double()
        for processor in (
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.9),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.001),
            transformers.TypicalLogitsWarper(0.8),
        ):
            scores = processor(torch.tensor(history.tokens.copy())[None], scores)
        history = history._replace(tokens=history.tokens.copy())
        for actual in (probabilities, ours):
            assert_same(
                actual(logits, params, full_order(None), history), scores.softmax(-1)[0].numpy()
            )


def test_presence_and_frequency_leave_out_the_prompt_by_default():
    params = ChainParams(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    history, logits = History(np.array([0, 1, 1, 2, 2]), 2), np.full(4, 4, np.float32)
    expected = torch.tensor([2, 2 - 0.75, 2 - 1, 4]).softmax(-1).numpy()
    for actual in (probabilities, ours):
        assert_same(actual(logits, params, ("penalties",), history), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_unusable_row_gives_no_distribution(model, bad):
    logits, params, history = random_case(np.random.default_rng(0), model, UNORDERED)
    logits[:] = -np.inf
    logits[30] = bad
    assert not ours(logits, params._replace(mirostat=1), LLAMA_CPP_ORDER, history).any()


def test_a_long_loop_still_leaves_a_grammars_only_token():
    params, history = ChainParams(0.01, dry_multiplier=100), History(np.zeros(5000, np.int64))
    logits = np.array([0, -np.inf], np.float32)
    for actual in (probabilities, ours):
        assert actual(logits, params, full_order(None), history).tolist() == [1, 0]


def test_an_order_may_leave_out_all_but_the_four_basic_stages():
    assert full_order("top-k;typ_p;top-p;min-p;penalties;temp") == (
        *("logit_bias", "top_k", "typical_p", "top_p", "min_p", "penalties", "dry", "top_n_sigma"),
        *("xtc", "temperature", "mirostat"),
    )
    assert complete_order(["dry", "min_p", "xtc", "temp"]) == "llama.cpp"
    order = full_order(complete_order(["temp", "xtc", "min_p"]))
    assert order.index("temperature") < order.index("xtc") < order.index("min_p")
    basic = "top_k,top_p,min_p,temperature"
    for wrong in ("top_k,xtc", f"{basic},xtc,xtc", f"{basic},tfs", f"mirostat,{basic}"):
        with pytest.raises(ValueError, match="should"):
            full_order(wrong)


def test_a_bias_is_read_in_both_spellings():
    entries = ("7=1.5", "7+1.5", "7-2", "7=-inf", "7-inf")
    assert [parse_bias(one)[1] for one in entries] == [1.5, 1.5, -2, -np.inf, -np.inf]
    for wrong in ("7", "a=1", "7=inf", "7=nan", "-7=1", "7=x"):
        with pytest.raises(ValueError, match="should"):
            parse_bias(wrong)
