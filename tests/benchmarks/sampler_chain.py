"""Our sampler against llama.cpp's own chain, on one row."""

import tempfile
import time
from pathlib import Path

import numpy as np

import tiny
from benchmarks.common import Row, alternate, ratio
from decodescope.sampling.order import LLAMA_CPP_ORDER
from decodescope.sampling.samplers import ORDERS, why_sampler_missing
from decodescope.sampling.stages import ChainParams, History, active_stages
from decodescope.worker.kernels import sampler as kernels
from decodescope.worker.sampling.host_chain import distribution
from decodescope.worker.sampling.ours import kernel_settings

_USUAL = ChainParams(0.8, 40, 0.95, 0.05, repeat_last_n=64, penalize_prompt=True)
_DRY_AND_XTC = {"dry_multiplier": 0.8, "xtc_probability": 0.5}
_CHAINS = {
    "its defaults": _USUAL,
    "with a repetition penalty": _USUAL._replace(repetition_penalty=1.1),
    "with the penalty, DRY and XTC": _USUAL._replace(repetition_penalty=1.1, **_DRY_AND_XTC),
    "DRY, min-p and XTC alone": ChainParams(min_p=0.02, **_DRY_AND_XTC),
}
_CALLS = 40


def rows(device):
    if device != "cpu" or why_sampler_missing("llama.cpp"):
        return
    import llama_cpp

    from ggufs import save_gguf

    with tempfile.TemporaryDirectory() as folder:
        save_gguf(path := Path(folder) / "a.gguf", tiny.make_model())
        model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for name, params in _CHAINS.items():
        for width in (49_152, 151_936):
            gain = _gain(params, width, llama_cpp.llama_model_get_vocab(model.model))
            figure = f"Our sampler against llama.cpp's chain: {name}, {width / 1000:.0f}k"
            yield Row(figure, "at least 2×", gain.times(), gain.within(low=2))


def _gain(params, width, vocabulary):
    """llama.cpp is not charged for filling its array of candidates, which it needs every time."""
    from llama_cpp_stages import Chain

    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (_CALLS, width)).astype(np.float32)
    # 1,000 tokens that end in a repeat, so that DRY has something to penalise.
    tokens = random.integers(300, width, 990)
    tokens = np.concatenate([tokens, tokens[100:110]])
    stages = active_stages(params, LLAMA_CPP_ORDER)
    chain = Chain(stages, params, vocabulary, width, tokens, draws=True)

    basic = kernel_settings(params.basic, ORDERS["llama.cpp"])

    def draw(row, uniform):
        # As in a run, the basic stages alone go straight to the fused kernel.
        if params is _USUAL:
            return kernels.pick(*kernels.distribution(row, basic), uniform)
        history = History(tokens, xtc_draw=uniform)
        return kernels.pick(*distribution(row, params, stages, history, {}), uniform)

    def theirs():
        seconds = 0
        for row in logits:
            chain.fill(row)
            start = time.thread_time()
            chain.apply()
            seconds += time.thread_time() - start
        return seconds

    def ours():
        seconds = 0
        for row, uniform in zip(logits, random.random(_CALLS), strict=True):
            # Into the cache, as llama.cpp's array is, and as a model's fresh logits are.
            fresh = row.copy()
            start = time.thread_time()
            draw(fresh, uniform)
            seconds += time.thread_time() - start
        return seconds

    return ratio(*alternate(theirs, ours, pairs=9))
