"""Our mask times, against a bare loop that calls each engine directly."""

import ctypes
import json
import time
from threading import Event

import numpy as np
import xgrammar

from benchmarks.common import Row, alternate, spec_for
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import ResourceLimits
from decodescope.worker.decode.model_cache import ModelCache
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.trial import Task

_FIELDS = {"name": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}}
_GRAMMAR = Grammar(
    format="json",
    text=json.dumps({"type": "object", "properties": _FIELDS, "required": ["name", "tags"]}),
)
_TEXT = json.dumps(
    {"name": "A thick soup of roasted tomatoes", "tags": ["warm", "quick to make"] * 4}
)


def rows(device):
    vocabulary = ModelCache().model(spec_for(device), lambda *_: None)[0].vocabulary
    tokens = vocabulary.longest_matches(_TEXT.encode())
    for name in (name for name in GRAMMAR_ENGINES if not why_engine_missing(name)):
        yield _compare(name, vocabulary, tokens)


def _compare(name, vocabulary, tokens):
    engine = PreparedEngine(name, vocabulary)
    with Sandbox(name, vocabulary, ResourceLimits(), Event()) as sandbox:
        sides = alternate(
            lambda: np.median(sandbox.run(Task(_GRAMMAR, (tokens,))).mask_us[:-1]),
            lambda: np.median(_bare(name, engine, engine.compile(_GRAMMAR), tokens, vocabulary)),
            pairs=15,
        )
    ours, bare = map(np.median, sides)
    met = bool(abs(ours - bare) <= max(3, 0.1 * bare))
    figure = f"Mask p50 against a bare loop: {name}"
    return Row(figure, "within 10% or 3 µs", f"{ours:,.1f} against {bare:,.1f} µs", met)


def _bare(name, engine, matcher, tokens, vocabulary):
    mask = xgrammar.allocate_token_bitmask(1, len(vocabulary))
    if name == "llguidance":
        call, arguments = matcher._matcher.unsafe_compute_mask_ptr, (mask.data_ptr(), mask.nbytes)
    elif name == "xgrammar":
        call, arguments = matcher._matcher.fill_next_token_bitmask, (mask,)
    elif name == "outlines":
        call, arguments = matcher._guide.write_mask_into, (mask.data_ptr(), mask.numel(), 4)
    else:
        from llama_cpp import llama_sampler_apply as call

        matcher._engine.every_token._array.size = len(vocabulary)
        arguments = matcher._sampler, ctypes.byref(matcher._engine.every_token._array)
    times = []
    for token in tokens:
        start = time.perf_counter_ns()
        call(*arguments)
        times.append((time.perf_counter_ns() - start) / 1000)
        matcher.advance(token)
    return times
