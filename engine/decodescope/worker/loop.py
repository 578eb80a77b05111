"""The decode loop."""

from collections import deque
from threading import Event

from decodescope.worker.batch import Batch
from decodescope.worker.clock import Clock
from decodescope.worker.recorder import Recorder
from decodescope.worker.request import Request


def decode(
    batch: Batch, waiting: deque[Request], clock: Clock, recorder: Recorder, stop: Event
) -> None:
    """Serve the requests until all have ended or `stop` is set.

    A step is the prefill of a waiting request, if a slot is free, or else one token for each.
    """
    masks = batch.masks
    while (waiting or batch.has_unfinished) and not stop.is_set():
        with clock.device("forward"):
            batch.drop_finished()
            prefill = bool(waiting) and not batch.is_full
            logits = batch.admit(waiting.popleft()) if prefill else batch.forward()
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
        # A step cannot hold the cost of sending its own time, so the next one does.
        with clock.host("probe"):
            recorder.record(requests, prefill, times, is_last=not (waiting or batch.has_unfinished))
