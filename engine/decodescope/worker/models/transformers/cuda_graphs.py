"""Captures a step as a CUDA graph, which then runs with one launch."""

import torch

from decodescope.worker.models.transformers.checks import check_logits
from decodescope.worker.models.transformers.static import Step


class Capturer:
    """Its graphs share one pool of memory, since only one runs at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pool = torch.cuda.graph_pool_handle()
        # The default one stays on the first GPU that was used.
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        expected = step().clone()
        # A step that waits for the device cannot be captured, and raises here without harm.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # torch restores the stream only after a capture that succeeds.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream),
        ):
            logits = step()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        logits.zero_()
        check_logits(replay(), expected, self._dtype)
        return replay
