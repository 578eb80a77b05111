"""Picks the fastest runtime that gives a model's own logits, and says why if it is not the best."""

import gc
import traceback

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec.run_spec import RuntimeName
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers.checks import check_against_eager, check_rewinding
from decodescope.worker.models.transformers.cuda_graphs import Capturer
from decodescope.worker.models.transformers.eager import EagerRuntime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.static import StaticRuntime, Step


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
    # Each is what is tried (compiled, captured), and what to say if it fails.
    attempts = {}
    if wanted == "compiled":
        attempts[True, captured] = "The model ran without torch.compile"
    if captured:
        attempts[False, True] = "The model ran eagerly, without CUDA graphs"
    # With no graph to capture and no batch to join, the model's own cache is quicker.
    if wanted in ("static", "compiled") or (
        wanted == "auto" and (on_cuda or slots > 1 or shape.rewinds_steps)
    ):
        attempts[False, False] = "The model ran eagerly with its own cache, not a static one"
    for (compiled, graphs), setback in attempts.items():
        try:
            return _static(model, shape, compiled, graphs, report), notes
        except Exception as error:
            # Any model's code may raise anything here; the eager runtime still runs it.
            traceback.print_exc()
            notes.append(f"{setback}: {first_line(error).rstrip('.')}.")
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
    model: Model, shape: CacheShape, compiled: bool, graphs: bool, report: OnProgress
) -> StaticRuntime:
    runtime = StaticRuntime(model, shape)
    capture = Capturer(model.module.dtype) if graphs else None
    tunings = ["torch.compile"] if compiled else []
    if graphs:
        tunings.append("CUDA graphs")

    def prepare(step: Step, progress: float) -> Step:
        report(f"Preparing {' and '.join(tunings)}", progress)
        if capture:
            return capture(step)
        step()
        return step

    if tunings:
        runtime.fix_shapes(prepare, compiled)
        runtime.name = ", ".join([runtime.name, *tunings])
    report("Checking the logits", None)
    check_against_eager(runtime, model, shape.slots)
    if max(shape.widths) > 1:
        check_rewinding(runtime, model, shape)
    return runtime
