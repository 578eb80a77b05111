"""Watches a worker's model runner: the stages of each step, and in full detail its logits."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from decodescope.backends.inside.messages import Note, Pass, WorkerReady
from decodescope.worker.vllm_plugin.hooks import (
    FIRST_RUNNER,
    SECOND_RUNNER,
    Around,
    attach,
    nothing,
)
from decodescope.worker.vllm_plugin.log import Log
from decodescope.worker.vllm_plugin.scheduler import STEP_TAG

if TYPE_CHECKING:
    from decodescope.worker.vllm_plugin.probing import Probed, Prober

_IDLE, _UNTIMED = "idle", ""
_BYTES_A_ROW = 4000


class Mark(NamedTuple):
    # What runs from here to the next mark.
    stage: str
    time: float
    event: torch.cuda.Event | None


class RunnerWatch:
    """Marks where each stage begins. On CUDA a mark has an event, which the log's thread reads."""

    def __init__(self, runner: Any, log: Log, probes: bool) -> None:
        self._runner, self._log, device = runner, log, runner.device
        if device.type not in ("cpu", "cuda"):
            log.turn_off(f"it times a CPU or CUDA, and this worker runs on {device.type}.")
            return
        self._is_on_cuda = device.type == "cuda"
        # The engine and the number of the step that is under way, if the scheduler made it.
        self._step: tuple[str, int] | None = None
        self._marks: list[Mark] = []
        self._spare_events: deque[torch.cuda.Event] = deque()
        self._constrained: Sequence[str] = ()
        self._probed: Probed | None = None
        self._prober: Prober | None = None
        is_first = FIRST_RUNNER["forward"].module in (one.__module__ for one in type(runner).mro())
        hooks = FIRST_RUNNER if is_first else SECOND_RUNNER
        missing = attach(hooks, runner, self._arounds(), log)
        # Their work would be taken for the last layer's, and the probe would miss the mask.
        self._sees_all = not any(hooks[name].stages and name != "draft" for name in missing)
        if probes and self._sees_all:
            from decodescope.worker.vllm_plugin import probing

            self._prober = probing.Prober(runner.vllm_config, device)
        elif probes:
            log.put(Note("Without those calls, the probabilities cannot be recorded either."))
        if self._prober and getattr(runner, "adaptive_verification", None):
            log.put(Note("With adaptive verification, a round's tokens have no probabilities."))
        if getattr(runner.vllm_config.parallel_config, "enable_batch_sharded_sampling", False):
            log.put(Note("Each rank samples a share of the batch, and only the first's is seen."))
        name = torch.cuda.get_device_name(device) if self._is_on_cuda else "cpu"
        title = f"vLLM's {'first' if is_first else 'second'} model runner"
        log.put(WorkerReady(name, title, self._is_on_cuda, bool(self._prober)))

    def _arounds(self) -> dict[str, Around]:
        return {
            "forward": (self._begin_forward, self._finish_forward),
            "finish": (self._begin_the_rest, self._finish_step),
            "logits": (self._begin_logits, nothing),
            "apply": (self._begin_apply, self._leave),
            "apply_first": (self._begin_first_apply, self._leave),
            "sample": (partial(self._begin_second_sample, "sampling"), self._finish_sample),
            "verify": (partial(self._begin_second_sample, "verify"), self._finish_sample),
            "sample_first": (self._begin_first_sample, self._finish_sample),
            "draft": (self._begin_draft, self._leave),
        }

    def _mark(self, stage: str) -> None:
        event = None
        if self._is_on_cuda:
            spare = self._spare_events
            event = spare.pop() if spare else torch.cuda.Event(enable_timing=True)
            event.record()
        self._marks.append(Mark(stage, perf_counter(), event))

    def _may_begin_a_stage(self) -> bool:
        """Not within another: a drafter may call the sampler."""
        return bool(self._step) and self._marks[-1].stage in ("forward", _UNTIMED)

    def _leave(self, has_entered: bool, _: Any = None) -> None:
        if has_entered:
            self._mark(_UNTIMED)

    def _begin_forward(self, scheduler_output: Any, *_: Any, **__: Any) -> bool:
        # A data-parallel engine with no work runs a dummy batch, which has no tag.
        if not (step := getattr(scheduler_output, STEP_TAG, None)):
            return False
        self._finish_step()
        self._step = step
        self._mark("forward")
        return True

    def _finish_forward(self, has_entered: bool, _: Any) -> None:
        if has_entered:
            self._mark(_IDLE)

    def _begin_the_rest(self, grammar_output: Any, *_: Any, **__: Any) -> None:
        if self._step:
            self._constrained = (
                grammar_output.structured_output_request_ids if grammar_output else ()
            )
            self._mark(_UNTIMED)

    def _begin_logits(self, *_: Any, **__: Any) -> None:
        if self._sees_all and self._may_begin_a_stage():
            self._mark("forward")

    def _begin_draft(self, *_: Any, **__: Any) -> bool:
        if may_begin := self._may_begin_a_stage():
            self._mark("draft")
        return may_begin

    def _begin_first_apply(
        self, scheduler_output: Any, grammar_output: Any, input_batch: Any, logits: torch.Tensor
    ) -> bool:
        return self._begin_apply(logits)

    def _begin_apply(self, logits: torch.Tensor, *_: Any, **__: Any) -> bool:
        if may_begin := self._may_begin_a_stage():
            self._keep_logits_and_begin("mask_apply", logits)
        return may_begin

    def _keep_logits_and_begin(self, stage: str, logits: torch.Tensor | None) -> None:
        """Both the mask and the sampler change them in place."""
        if self._prober and logits is not None:
            self._mark("probe")
            self._prober.keep(logits)
        self._mark(stage)

    def _begin_first_sample(
        self, logits: torch.Tensor | None, spec_decode_metadata: Any, *_: Any, **__: Any
    ) -> tuple[list[str], Any] | None:
        if not self._may_begin_a_stage():
            return None
        self._keep_logits_and_begin("verify" if spec_decode_metadata else "sampling", logits)
        drafts = spec_decode_metadata.num_draft_tokens if spec_decode_metadata else None
        return self._runner.input_batch.req_ids, drafts and np.add(drafts, 1)

    def _begin_second_sample(
        self, stage: str, logits: torch.Tensor, input_batch: Any, *_: Any, **__: Any
    ) -> tuple[list[str], Any] | None:
        if not self._may_begin_a_stage():
            return None
        self._keep_logits_and_begin(stage, logits)
        if stage == "sampling":
            return input_batch.req_ids, None
        # Then only the GPU knows which rows are whose.
        if getattr(self._runner, "adaptive_verification", None):
            return [], None
        return input_batch.req_ids, np.diff(input_batch.cu_num_logits_np)

    def _finish_sample(self, batch: tuple[list[str], Any] | None, output: Any) -> None:
        """`batch` has its requests, and their counts of rows unless each has one."""
        if batch and self._prober:
            self._mark("probe")
            self._probed = self._prober.probe(*batch, output.sampled_token_ids, self._constrained)
        self._leave(bool(batch))

    def _finish_step(self, *_: Any) -> None:
        if self._step:
            rows = len(self._probed.first_rows) if self._probed else 0
            read = partial(self._read, self._step, self._marks, self._probed)
            self._log.put(read, _BYTES_A_ROW * rows)
        self._step, self._marks, self._probed = None, [], None

    def _read(
        self, step: tuple[str, int], marks: list[Mark], probed: "Probed | None"
    ) -> Pass | None:
        if last := marks[-1].event:
            # Or this thread would start a context on the first GPU.
            torch.cuda.set_device(self._runner.device)
            if not last.query():
                return None
        stages: dict[str, float] = {}
        wall: dict[str, float] = {}
        for mark, following in pairwise(marks):
            took = on_host = 1000 * (following.time - mark.time)
            if mark.event and following.event:
                took = mark.event.elapsed_time(following.event)
            stages[mark.stage] = stages.get(mark.stage, 0) + took
            wall[mark.stage] = wall.get(mark.stage, 0) + on_host
        self._spare_events.extend(mark.event for mark in marks if mark.event)
        seen = Pass(*step, stages, wall, idle_ms=stages.pop(_IDLE, 0))
        stages.pop(_UNTIMED, None)
        if probed:
            rows, seen.first_rows = probed.rows(), probed.first_rows
            seen.probes, seen.distributions = (
                rows["probes"].tobytes(),
                rows["distributions"].tobytes(),
            )
        return seen
