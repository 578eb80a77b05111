"""Captures a step as a CUDA graph, which then runs with one launch."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from decodescope.worker.models.transformers.runtimes.checks import check_logits
from decodescope.worker.models.transformers.runtimes.static import Step


class Capturer:
    """Its graphs share one pool of memory, since only one runs at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pool = torch.cuda.graph_pool_handle()
        # The default one stays on the first GPU that was used.
        self._stream = torch.cuda.Stream()
        self.captured = 0
        # One for each step that got no graph.
        self.failures: list[Exception] = []

    def __call__(self, step: Step) -> Step:
        """A step that cannot be captured is given back. At another shape it may well be."""
        expected = step().clone()
        graph = torch.cuda.CUDAGraph()
        try:
            # torch restores the stream only after a capture that succeeds.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream),
                _waits_forbidden(),
            ):
                logits = step()
        except RuntimeError as error:
            traceback.print_exc()
            # Its frames would hold on to the step's memory.
            self.failures.append(error.with_traceback(None))
            # torch does not take a pool again once its only graph has gone.
            self._pool = self._pool if self.captured else torch.cuda.graph_pool_handle()
            return step

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        logits.zero_()
        check_logits(replay(), expected, self._dtype)
        self.captured += 1
        return replay


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    """A wait for the device then raises before it can spoil the capture.

    It must be looked for inside the capture, since transformers runs experts differently there.
    """
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
