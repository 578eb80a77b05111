"""Picks the fastest runtime that gives a model's own logits, and says why if it is not the best."""

import gc
import traceback

from decodescope.errors import DecodescopeError, first_line
from decodescope.spec import RuntimeName
from decodescope.worker.runtimes import Needs, Runtime
from decodescope.worker.runtimes.checks import check_against_eager, check_rewinding
from decodescope.worker.runtimes.cuda_graphs import Capturer
from decodescope.worker.runtimes.eager import EagerRuntime
from decodescope.worker.runtimes.model import Model
from decodescope.worker.runtimes.progress import Report
from decodescope.worker.runtimes.static import StaticRuntime, Step


def choose_runtime(
    model: Model, wanted: RuntimeName, needs: Needs, report: Report
) -> tuple[Runtime, list[str]]:
    """The runtime, with notes for the session."""
    notes, slots = [], needs.slots
    if needs.hidden:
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
        wanted == "auto" and (on_cuda or slots > 1 or needs.rewinds_steps)
    ):
        attempts[False, False] = "The model ran eagerly with its own cache, not a static one"
    for (compiled, graphs), setback in attempts.items():
        try:
            return _static(model, needs, compiled, graphs, report), notes
        except Exception as error:
            # Any model's code may raise anything here; the eager runtime still runs it.
            traceback.print_exc()
            notes.append(f"{setback}: {first_line(error).rstrip('.')}.")
        # The failed attempt's cache must go before the next one is allocated.
        gc.collect()
    if slots > 1:
        notes.append("Each request had a forward pass of its own, so batching saved no time.")
    eager = EagerRuntime(model, needs)
    try:
        if max(needs.widths) > 1:
            check_rewinding(eager, model, needs)
    except Exception as error:
        raise DecodescopeError(
            f"The cache of {model.info.architecture} cannot be rolled back after a rejected draft "
            f"({first_line(error).rstrip('.')}). Run it without a drafter."
        ) from error
    return eager, notes


def _static(
    model: Model, needs: Needs, compiled: bool, graphs: bool, report: Report
) -> StaticRuntime:
    runtime = StaticRuntime(model, needs)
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
    check_against_eager(runtime, model, needs.slots)
    if max(needs.widths) > 1:
        check_rewinding(runtime, model, needs)
    return runtime
