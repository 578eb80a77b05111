"""The decode loop."""

from threading import Event

from decodescope.worker.arrivals import Arrivals
from decodescope.worker.batch import Batch
from decodescope.worker.clock import Clock
from decodescope.worker.recorder import Recorder


def decode(batch: Batch, arrivals: Arrivals, clock: Clock, recorder: Recorder, stop: Event) -> None:
    """Serve the requests until all have ended or `stop` is set.

    A step is the prefill of a waiting request, if a slot is free, or else one token for each.
    """
    masks = batch.masks
    while (arrivals or batch.has_unfinished) and not stop.is_set():
        if not batch.has_unfinished and not clock.has_reached(arrivals.next_ms):
            clock.idle_until(arrivals.next_ms, stop)
            continue
        with clock.device("forward"):
            batch.drop_finished()
            prefill = clock.has_reached(arrivals.next_ms) and not batch.is_full
            logits = batch.admit(arrivals.take()) if prefill else batch.forward()
        requests = batch.requests[-1:] if prefill else batch.requests
        if masks and prefill:
            with clock.host("grammar_advance"):
                masks.start(requests[0])
        choice = batch.choose(logits, requests, clock)
        with clock.device("probe"):
            recorder.probe(logits, choice, requests)
        clock.wait()

        tokens = choice.tokens.tolist()
        if masks:
            with clock.host("grammar_advance"):
                masks.advance(requests, tokens)
        for request, token in zip(requests, tokens, strict=True):
            request.append(token)
        times = clock.end_step()
        arrivals.end(requests, times["start_ms"] + times["total_ms"])
        # A step cannot hold the cost of sending its own time, so the next one does.
        with clock.host("probe"):
            recorder.record(
                requests, prefill, times, is_last=not (arrivals or batch.has_unfinished)
            )
