"""Picks the fastest runtime that gives a model's own logits, and says why if it is not the best."""

import gc
import traceback

from decodescope.errors import first_line
from decodescope.spec import RuntimeName
from decodescope.worker.runtimes import Runtime
from decodescope.worker.runtimes.checks import check_against_eager
from decodescope.worker.runtimes.cuda_graphs import Capturer
from decodescope.worker.runtimes.eager import EagerRuntime
from decodescope.worker.runtimes.model import Model
from decodescope.worker.runtimes.progress import Report
from decodescope.worker.runtimes.static import StaticRuntime, Step


def choose_runtime(
    model: Model, wanted: RuntimeName, slots: int, capacity: int, report: Report
) -> tuple[Runtime, list[str]]:
    """The runtime, with notes for the session."""
    notes = []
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
    if wanted in ("static", "compiled") or (wanted == "auto" and (on_cuda or slots > 1)):
        attempts[False, False] = "The model ran eagerly with its own cache, not a static one"
    for (compiled, graphs), setback in attempts.items():
        try:
            return _static(model, slots, capacity, compiled, graphs, report), notes
        except Exception as error:
            # Any model's code may raise anything here; the eager runtime still runs it.
            traceback.print_exc()
            notes.append(f"{setback}: {first_line(error).rstrip('.')}.")
        # The failed attempt's cache must go before the next one is allocated.
        gc.collect()
    if slots > 1:
        notes.append("Each request had a forward pass of its own, so batching saved no time.")
    return EagerRuntime(model), notes


def _static(
    model: Model, slots: int, capacity: int, compiled: bool, graphs: bool, report: Report
) -> StaticRuntime:
    runtime = StaticRuntime(model, slots, capacity)
    capture = Capturer(model.module.dtype) if graphs else None
    tunings = ["torch.compile"] * compiled + ["CUDA graphs"] * graphs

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
    check_against_eager(runtime, model, slots)
    return runtime
