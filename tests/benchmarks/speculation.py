"""Drafting against plain decoding, and against transformers' assisted generation."""

import time

import torch

from benchmarks.common import Row, alternate, ratio
from decodescope.analysis.requests.outputs import request_reports
from decodescope.errors import DecodescopeError
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file
from decodescope.worker.decode.runner import Runner
from decodescope_assets import EXAMPLES
from in_process import run_here

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


def rows(device):
    example = read_run_file(EXAMPLES / "copying.yaml") | {"device": device, "detail": "timing"}
    example["speculation"]["baseline"] = False
    try:
        Runner().model_cache.model(make_spec(example | {"model": TARGET}), lambda *_: None)
    except DecodescopeError as error:
        yield Row("Speculation needs real weights", "", str(error), None)
        return
    example |= {"model": TARGET} | ({"dtype": "float32"} if device == "cpu" else {})
    yield _copying(example)
    for name, drafting in (("ngram", example["speculation"]), ("SmolLM2-135M", _SMALL_MODEL)):
        yield _against_assisted(name, example | {"speculation": drafting, "max_tokens": 40})


_SMALL_MODEL = {"draft": DEFAULT_MODEL, "max_draft_len": 4, "baseline": False}


def _copying(example):
    local = Runner()

    def tpot_ms(**changes):
        return request_reports(run_here(make_spec(example | changes), local))[0].tpot_ms

    gain = ratio(*alternate(lambda: tpot_ms(speculation=None), tpot_ms, pairs=3))
    figure = "`ngram` against plain decoding: SmolLM2-360M on the copying example"
    return Row(figure, "at least 1.5×", gain.times(), gain.within(low=1.5))


def _against_assisted(name, settings):
    """Both have the same weights and draft length, and are timed from prompt to last token."""
    spec, local = make_spec(settings), Runner()
    (request,) = request_reports(run_here(spec, local))
    model, length = local.model_cache.model(spec, print)[0], spec.speculation.max_draft_len
    options = {"prompt_lookup_num_tokens": length}
    if name != "ngram":
        small = local.draft_cache.model(spec.model_copy(update={"model": DEFAULT_MODEL}), print)[0]
        small.module.generation_config.update(
            num_assistant_tokens=length,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0,
        )
        options = {"assistant_model": small.module}
    ids = torch.tensor([request.prompt_ids], device=model.device)

    def theirs():
        start = time.perf_counter()
        output = model.module.generate(
            ids, max_new_tokens=spec.max_tokens, do_sample=False, **options
        )
        return (time.perf_counter() - start) * 1000 / (output.shape[1] - ids.shape[1])

    def ours():
        (request,) = request_reports(run_here(spec, local))
        return request.total_ms / len(request.token_ids)

    gain = ratio(*alternate(theirs, ours, pairs=6))
    figure = f"Tokens/s against assisted `generate`, drafting by {name}"
    return Row(figure, "at least 1×", gain.times(), gain.within(low=1))
