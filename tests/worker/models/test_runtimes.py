"""Every runtime gives the logits of the model run on each text alone, with no cache."""

import math
import random
from functools import partial

import pytest
import torch
import transformers

import tiny
from decodescope.errors import DecodescopeError
from decodescope.worker.models.runtime import CacheShape
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes.choice import choose_runtime
from decodescope.worker.models.transformers.runtimes.eager import EagerRuntime
from decodescope.worker.models.transformers.runtimes.slot_cache import SlotCache
from decodescope.worker.models.transformers.runtimes.static import StaticRuntime
from decodescope.worker.tokenization.token_table import TokenTable
from in_process import run_here, uncached_logits

NEEDS = CacheShape(slots=5, capacity=300)
DRAFTING = NEEDS._replace(widths=(1, 4))
STATIC = {
    "llama": (transformers.LlamaConfig, {}),
    "gpt2": (transformers.GPT2Config, {}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 8}),
    "mistral": (transformers.MistralConfig, {"sliding_window": 9}),
    "gemma2": (transformers.Gemma2Config, {"sliding_window": 9, "head_dim": 8}),
}
EAGER_ONLY = {"bloom": (transformers.BloomConfig, {}), "mamba": (transformers.MambaConfig, {})}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def make(family="llama", device="cpu"):
    config_class, changes = (STATIC | EAGER_ONLY)[family]
    module = tiny.make_model(config_class, **changes).to(device)
    tokenizer = tiny.make_tokenizer()
    return Model(module, tokenizer, TokenTable.of_tokenizer(tokenizer, tiny.EOS), None)


def choose(model, wanted="auto"):
    return choose_runtime(model, wanted, NEEDS, lambda *_: None)


def exercise(runtime, model):
    """Rows come and go, through a full batch, padded ones and both cache lengths."""
    chance, texts = random.Random(0), []

    def check(logits, rows):
        expected = torch.stack([uncached_logits(model.module, text) for text in rows])
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)

    for action in [
        3,
        12,
        "step",
        1,
        254,
        7,
        *["step"] * 4,
        "drop",
        "step",
        "drop",
        "step",
        2,
        "step",
    ]:
        if action == "step":
            tokens = [chance.randrange(4, 260) for _ in texts]
            texts = [[*text, token] for text, token in zip(texts, tokens, strict=True)]
            check(runtime.forward([[token] for token in tokens]), texts)
        elif action == "drop":
            runtime.release(1)
            texts[1] = texts.pop()
        else:
            texts.append([chance.randrange(4, 260) for _ in range(action)])
            check(runtime.admit(texts[-1]), texts[-1:])
        assert runtime.cached_tokens == sum(map(len, texts))


@pytest.mark.parametrize("family", STATIC)
def test_the_default_runtime(family, device):
    model = make(family, device)
    runtime, notes = choose(model)
    assert (runtime.name, notes) == ("static cache" + ", CUDA graphs" * (device == "cuda"), [])
    exercise(runtime, model)


@pytest.mark.parametrize("family", STATIC)
def test_the_padded_shapes_that_graphs_capture(family):
    model = make(family)
    runtime = StaticRuntime(model, NEEDS)
    runtime.fix_shapes(lambda step, progress: step)
    exercise(runtime, model)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_eager_runtime(family, device):
    model = make(family, device)
    exercise(EagerRuntime(model), model)


def test_the_compiled_runtime(device, monkeypatch):
    if device == "cpu":
        # This traces the same graph, without a C++ compiler and a minute of its time.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model = make(device=device)
    runtime, notes = choose(model, "compiled")
    assert "torch.compile" in runtime.name and not notes
    exercise(runtime, model)


@pytest.mark.parametrize("family", EAGER_ONLY)
def test_a_model_with_its_own_kind_of_cache_runs_eagerly_and_says_so(family):
    model = make(family)
    runtime, notes = choose(model)
    assert runtime.name == "eager" and "ran eagerly" in notes[0] and "no time" in notes[1]
    exercise(runtime, model)


@pytest.mark.parametrize("family", STATIC)
@pytest.mark.parametrize("kind", ["auto", "padded", "eager"])
def test_drafts_of_any_length_are_read_and_rewound(family, kind, device):
    model, chance = make(family, device), random.Random(1)
    runtime, _ = choose_runtime(model, kind.replace("padded", "static"), DRAFTING, lambda *_: None)
    if kind == "padded":
        runtime.fix_shapes(lambda step, progress: step)
    texts = [[chance.randrange(4, 260) for _ in range(length)] for length in (2, 250, 11)]
    for text in texts:
        runtime.admit(text, rewindable=True)
    for _ in range(6):
        tokens = [[chance.randrange(4, 260) for _ in range(chance.randint(1, 4))] for _ in texts]
        expected = [
            uncached_logits(model.module, text + own[: count + 1])
            for text, own in zip(texts, tokens, strict=True)
            for count in range(len(own))
        ]
        torch.testing.assert_close(
            runtime.forward(tokens), torch.stack(expected), atol=2e-3, rtol=1e-3
        )
        runtime.rewind(wrong := [chance.randrange(len(own)) for own in tokens])
        for text, own, count in zip(texts, tokens, wrong, strict=True):
            text += own[: len(own) - count]


def test_a_cache_that_cannot_be_rolled_back_is_refused(monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "crop", lambda self, count: None)
    with pytest.raises(DecodescopeError, match="cannot be rolled back"):
        choose_runtime(make(), "eager", DRAFTING, lambda *_: None)


def test_wrong_logits_fail_the_warm_up_check(monkeypatch, tiny_spec):
    aim = SlotCache.aim
    monkeypatch.setattr(SlotCache, "aim", lambda self, places, n: aim(self, places - 1, n))
    info = run_here(tiny_spec(batch_size=2)).info
    assert info.runtime == "eager" and "off the eager step's" in info.notes[0]


def test_a_cache_that_cannot_fit_is_not_allocated():
    runtime, notes = choose_runtime(make(), "auto", CacheShape(256, 2**32), lambda *_: None)
    assert runtime.name == "eager" and "do not fit in memory" in notes[0]


def test_nan_left_by_one_request_does_not_reach_the_next():
    model = make()
    model.module.model.embed_tokens.weight[99] = math.nan
    runtime = StaticRuntime(model, CacheShape(2, 32))
    runtime.admit([99] * 9)
    runtime.release(0)
    runtime.admit([5])
    runtime.admit([5] * 9)
    assert runtime.forward([[6], [6]]).isfinite().all()


@pytest.mark.gpu
def test_a_step_that_waits_for_the_device_is_not_captured():
    model = make(device="cuda")
    model.module.lm_head.register_forward_hook(
        lambda *values: values[2] + values[2].sum().item() * 0
    )
    runtime, notes = choose(model)
    assert runtime.name == "static cache" and "without CUDA graphs" in notes[0]
    exercise(runtime, model)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_two_gpus(tiny_model):
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places = first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], 1)
    module = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, device_map=places)
    model = Model(module, tiny.make_tokenizer(), make().table, None)
    runtime, notes = choose(model)
    assert runtime.name == "static cache" and "2 GPUs" in notes[0]
    exercise(runtime, model)
