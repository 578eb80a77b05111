"""The decode loop."""

from contextlib import nullcontext
from threading import Event

from decodescope.worker.arrivals import Arrivals
from decodescope.worker.batch import Batch
from decodescope.worker.clock import Clock
from decodescope.worker.place import places_of
from decodescope.worker.recorder import Recorder


def decode(batch: Batch, arrivals: Arrivals, clock: Clock, recorder: Recorder, stop: Event) -> None:
    """Serve the requests until all have ended or `stop` is set.

    A step is the prefill of a waiting request, if a slot is free, or else a round for each. A round
    gives one token, and as many more as it accepts of the request's drafts.
    """
    while (arrivals or batch.has_unfinished) and not stop.is_set():
        if not batch.has_unfinished and not clock.has_reached(arrivals.next_ms):
            clock.idle_until(arrivals.next_ms, stop)
            continue
        batch.drop_finished(clock)
        prefill = clock.has_reached(arrivals.next_ms) and not batch.is_full
        logits = batch.admit(arrivals.take(), clock) if prefill else batch.forward(clock)
        requests = batch.requests[-1:] if prefill else batch.requests
        places = places_of(requests)
        choice = batch.choose(logits, places, clock)

        drafted = len(places) > len(requests)
        if drafted and batch.speculator:
            with clock.device("verify"):
                choice = batch.speculator.verify(logits, choice, places)
        else:
            # Launched now, a GPU's probe hides behind the forward pass.
            with clock.device("probe"):
                recorder.probe(logits, choice, places)
        clock.wait()

        with clock.host("verify") if drafted else nullcontext():
            rows = batch.emit(places, choice)
        emitted = [places[row] for row in rows]
        if drafted:
            # Only now is it known which places count.
            with clock.device("probe"):
                recorder.probe_rows(logits, choice, emitted, rows)
            clock.wait()
        batch.settle(emitted, prefill, clock)

        times = clock.end_step()
        arrivals.end(requests, times["start_ms"] + times["total_ms"])
        # A step cannot hold the cost of sending its own time, so the next one does.
        with clock.host("probe"):
            is_last = not (arrivals or batch.has_unfinished)
            recorder.record(requests, emitted, prefill, times, is_last)
