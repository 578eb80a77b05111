"""Our loop, recording, against transformers' `generate` and against the memory's bandwidth."""

import time

import numpy as np
import torch

from benchmarks.common import LARGE, SMALL, Row, alternate, mean_step_ms, ratio, record, spec_for
from decodescope.analysis.timing.stages import decode_steps
from decodescope.backends.local.engine import Engine
from decodescope.worker.decode.runner import Runner
from in_process import run_here


class TokenTimes(list):
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def rows(device):
    for shape, target in {SMALL: 5, LARGE: 2}.items() if device == "cuda" else [(SMALL, 1)]:
        yield from _against_generate(device, shape, target)
    if device == "cuda":
        yield from _after_a_long_prompt()
        yield from map(_compiled, (SMALL, LARGE))


def _compiled(shape):
    local, greedy = Runner(), {"sampling": {"temperature": 0}, "grammar": None}
    usual, compiled = (
        mean_step_ms(run_here(spec_for("cuda", shape, runtime=runtime, **greedy), local))
        for runtime in ("auto", "compiled")
    )
    return Row(
        f"`--runtime compiled` against `auto`: {shape}", "", f"{usual / compiled:.2f}×", None
    )


def _after_a_long_prompt():
    """Here a step that reads its cache badly, or copies it, would show."""
    settings = {"prompt": "ab" * 3500, "max_tokens": 41, "detail": "timing"}
    settings |= {"grammar": {"format": "regex", "text": "(ab){500}"}}
    drafts = {"draft": "ngram", "max_draft_len": 4, "baseline": False}
    local = Runner()
    graphs, eager, drafting = (
        np.median(decode_steps(run_here(spec, local))["forward_ms"])
        for changes in ({}, {"runtime": "eager"}, {"speculation": drafts})
        for spec in [spec_for("cuda", LARGE, **settings | changes)]
    )
    figure = f"Graphs against `--runtime eager`: {LARGE}'s forward pass after 7,000 tokens"
    yield Row(figure, "at least 1×", f"{eager / graphs:.2f}× ({graphs:.3g} ms)", graphs <= eager)
    yield Row("… verifying 4 drafts against one token", "", f"{drafting / graphs:.2f}×", None)


def _against_generate(device, shape, target):
    """Both are greedy, with no grammar, and timed from the first token to the last."""
    spec = spec_for(device, shape, sampling={"temperature": 0}, grammar=None)
    local = Runner()
    model, _ = local.model_cache.model(spec, lambda *_: None)
    ids = torch.tensor([model.tokenizer.encode(spec.prompt)], device=model.device)

    def generate_ms():
        times = TokenTimes()
        model.module.generate(ids, max_new_tokens=spec.max_tokens, do_sample=False, streamer=times)
        return np.diff(times[1:]).mean() * 1000

    with Engine() as engine:
        pairs = 8 if device == "cuda" else 40
        theirs, ours = alternate(generate_ms, lambda: mean_step_ms(record(engine, spec)), pairs)
    gain = ratio(theirs, ours)
    figure = f"Tokens/s against `generate`: {shape}, batch 1"
    yield Row(figure, f"at least {target}×", gain.times(), gain.within(low=target))
    yield Row("… our step", "", f"{np.median(ours):.3g} ms", None)
    if shape == LARGE:
        # A step reads one row of the embedding, and all of every other weight.
        embedding = model.module.get_input_embeddings().weight
        weights = sum(each.nbytes for each in model.module.parameters()) - embedding.nbytes
        over = np.median(ours) / (weights / _bytes_read_in_a_ms())
        yield Row(
            f"{shape} step against reading its weights", "at most 1.5×", f"{over:.2f}×", over <= 1.5
        )


def _bytes_read_in_a_ms():
    values = torch.ones(2**30, device="cuda")
    values.sum().item()
    start = time.perf_counter()
    for _ in range(50):
        total = values.sum()
    total.item()
    return 50 * values.nbytes / (time.perf_counter() - start) / 1000
