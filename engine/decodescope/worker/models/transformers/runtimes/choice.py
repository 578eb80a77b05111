"""Picks the fastest runtime that gives a model's own logits, and says why if it is not the best."""

import gc
import traceback
from contextlib import ExitStack
from typing import NamedTuple

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec.run_spec import RuntimeName
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes.checks import (
    check_against_eager,
    check_rewinding,
)
from decodescope.worker.models.transformers.runtimes.cuda_graphs import Capturer
from decodescope.worker.models.transformers.runtimes.eager import EagerRuntime
from decodescope.worker.models.transformers.runtimes.fusing import fused_layers
from decodescope.worker.models.transformers.runtimes.static import StaticRuntime, Step


class _Tuning(NamedTuple):
    compiled: bool = False
    graphs: bool = False
    # Whether our Triton kernels stand in for torch's. Outside a graph they are slow to launch.
    kernels: bool = False


def choose_runtime(
    model: Model, wanted: RuntimeName, shape: CacheShape, report: OnProgress
) -> tuple[Runtime, list[str]]:
    """The runtime, with notes for the session."""
    notes, slots = [], shape.slots
    if shape.hidden:
        model.watch_hidden()
    on_cuda = model.device.type == "cuda"
    captured = on_cuda and len(model.devices) == 1 and wanted in ("auto", "compiled")
    if len(model.devices) > 1:
        notes.append(
            f"The model is spread over {len(model.devices)} GPUs, so it ran without CUDA graphs."
        )
    # What is tried, best first, and what to say if it fails.
    attempts = {}
    if wanted == "compiled":
        compiling = _Tuning(compiled=True, graphs=captured, kernels=captured)
        attempts[compiling] = "The model ran without torch.compile"
    if captured:
        attempts[_Tuning(graphs=True, kernels=True)] = "The model ran without fused kernels"
        attempts[_Tuning(graphs=True)] = "The model ran eagerly, without CUDA graphs"
    # With no graph to capture and no batch to join, the model's own cache is quicker.
    if wanted in ("static", "compiled") or (
        wanted == "auto" and (on_cuda or slots > 1 or shape.rewinds_steps)
    ):
        attempts[_Tuning()] = "The model ran eagerly with its own cache, not a static one"
    for tuning, setback in attempts.items():
        try:
            runtime, own_notes = _static(model, shape, tuning, report)
            return runtime, notes + own_notes
        except Exception as error:
            # Any model's code may raise anything here; the eager runtime still runs it.
            traceback.print_exc()
            cause = f": {first_line(error).rstrip('.')}."
            # Of the setbacks that have one cause, the last implies the others.
            notes = [*(note for note in notes if not note.endswith(cause)), setback + cause]
        # The failed attempt's cache must go before the next one is allocated.
        gc.collect()
    if slots > 1:
        notes.append("Each request had a forward pass of its own, so batching saved no time.")
    eager = EagerRuntime(model, shape)
    try:
        if max(shape.widths) > 1:
            check_rewinding(eager, model, shape)
    except Exception as error:
        raise DecodescopeError(
            f"The cache of {model.info.architecture} cannot be rolled back after a rejected draft "
            f"({first_line(error).rstrip('.')}). Run it without a drafter."
        ) from error
    return eager, notes


def _static(
    model: Model, shape: CacheShape, tuning: _Tuning, report: OnProgress
) -> tuple[StaticRuntime, list[str]]:
    runtime, notes = StaticRuntime(model, shape, tuning.kernels), []
    capture = Capturer(model.module.dtype) if tuning.graphs else None
    names = ["torch.compile"] if tuning.compiled else []
    if capture:
        names.append("CUDA graphs")

    def prepare(step: Step, progress: float) -> Step:
        report(f"Preparing {' and '.join(names)}", progress)
        if capture:
            return capture(step)
        step()
        return step

    with ExitStack() as changes:
        if tuning.kernels and not tuning.compiled:
            changes.enter_context(fused_layers(model.module))
        # Where transformers does not choose by itself, this is how its `generate` runs experts.
        if capture and (decoding := getattr(model.module, "_optimize_model_for_decode", None)):
            changes.enter_context(decoding())
        if names:
            runtime.fix_shapes(prepare, tuning.compiled)
    if capture and capture.failures:
        if not capture.captured:
            raise capture.failures[0]
        notes.append(
            f"{len(capture.failures)} of the {len(capture.failures) + capture.captured} shapes of "
            f"a step ran without CUDA graphs: {first_line(capture.failures[0]).rstrip('.')}."
        )
    runtime.name = ", ".join([runtime.name, *names])
    report("Checking the logits", None)
    check_against_eager(runtime, model, shape.slots)
    if max(shape.widths) > 1:
        check_rewinding(runtime, model, shape)
    return runtime, notes
