"""The decode loop."""

from contextlib import nullcontext
from threading import Event

from decodescope.worker.decode.batch import DecodeBatch
from decodescope.worker.measure.recorder import StepRecorder
from decodescope.worker.requests.arrivals import Arrivals
from decodescope.worker.requests.position import positions_of
from decodescope.worker.timing.clock import Clock


def decode(
    batch: DecodeBatch, arrivals: Arrivals, clock: Clock, recorder: StepRecorder, stop: Event
) -> None:
    """Serve the requests until all have ended or `stop` is set.

    A step is the prefill of a waiting request, if a slot is free, or else a round for each. A round
    gives one token, and as many more as it accepts of the request's drafts.
    """
    try:
        _serve(batch, arrivals, clock, recorder, stop)
    finally:
        if clock.helper:
            clock.helper.finish()
        recorder.flush()


def _serve(
    batch: DecodeBatch, arrivals: Arrivals, clock: Clock, recorder: StepRecorder, stop: Event
) -> None:
    while (arrivals or batch.has_unfinished) and not stop.is_set():
        if not batch.has_unfinished and not clock.has_reached(arrivals.next_ms):
            recorder.flush()
            clock.idle_until(arrivals.next_ms, stop)
            continue
        batch.drop_finished(clock)
        prefill = clock.has_reached(arrivals.next_ms) and not batch.is_full
        if prefill:
            requests = [arrivals.take()]
            logits, positions = batch.admit(requests[0], clock), positions_of(requests)
        else:
            requests = batch.requests
            logits, positions = batch.forward(clock)
        logits = batch.bring_to_sampler(logits, positions, clock)
        selection = batch.choose(logits, positions, clock)

        drafted = len(positions) > len(requests)
        if drafted and batch.speculator:
            with clock.device("verify", logits):
                selection = batch.speculator.verify(logits, selection, positions)
        else:
            with clock.device("probe", logits):
                recorder.probe(logits, selection, positions)
        clock.wait()

        with clock.host("verify") if drafted else nullcontext():
            rows = batch.emit(positions, selection)
        emitted = [positions[row] for row in rows]
        if drafted:
            # Only now is it known which positions count.
            with clock.device("probe", logits):
                recorder.probe_rows(logits, selection, emitted, rows)
            clock.wait()
        batch.settle(emitted, prefill, clock)

        times = clock.end_step()
        if later_turns := arrivals.end(requests, times.end_ms):
            # Encoding their prompts is no part of the next step.
            clock.restart_step()
        # A step cannot hold the cost of sending its own time, so the next one does.
        with clock.host("probe"):
            is_last = not (arrivals or batch.has_unfinished)
            recorder.record(requests, emitted, prefill, times, is_last, later_turns)
            clock.defer(recorder.flush, any(request.finish_reason for request in requests))
