"""The requests being decoded, each in one row of the runtime."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from decodescope.session.records import Origin
from decodescope.worker.device import download
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.models.runtime import LaunchingRuntime, Runtime
from decodescope.worker.requests.position import Position, positions_of
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.sampling.stage import Sampler
from decodescope.worker.sampling.strategies import Selection, Strategy
from decodescope.worker.speculation.speculator import Speculator
from decodescope.worker.timing.clock import Clock


@dataclass
class DecodeBatch:
    """The requests that hold a slot, and what a step does to them. The loop calls, in turn:

    1. `admit` for a prefill, or `forward` for a round, which give the logits.
    2. `bring_to_sampler`, and `choose`, which picks a token at each position.
    3. `emit`, which gives each request its tokens.
    4. `settle`, which rewinds the rejected drafts and advances the grammars.
    """

    runtime: Runtime
    slots: int
    choose: Strategy
    masks: Masks | None
    speculator: Speculator | None
    sampler: Sampler
    # Whether every step needs its masks, which can then be computed while a GPU works.
    masks_first: bool = False
    requests: list[RunningRequest] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.requests) == self.slots

    @property
    def has_unfinished(self) -> bool:
        return any(not request.finish_reason for request in self.requests)

    @cached_property
    def _launching(self) -> LaunchingRuntime | None:
        """The runtime, if it must be asked not to wait for its GPU while the masks are computed."""
        if self.masks_first and isinstance(self.runtime, LaunchingRuntime):
            return self.runtime if self.runtime.leaves_the_host_free else None
        return None

    def admit(self, request: RunningRequest, clock: Clock) -> Tensor:
        self.requests.append(request)
        if self.masks and self.masks.compile(request):
            clock.restart_step()
        with clock.device("forward"):
            logits = self.runtime.admit(request.prompt_ids, rewindable=bool(self.speculator))
        if self.speculator:
            with clock.device("draft"):
                self.speculator.admit(request)
        if self.masks:
            with clock.host("grammar_advance"):
                self.masks.start(request)
        return logits

    def forward(self, clock: Clock) -> tuple[Tensor, list[Position]]:
        """The logits after each request's last token and each of its drafts, with those places."""
        if self.speculator:
            with clock.device("draft"):
                self.speculator.draft(self.requests)
        tokens = [[request.token_ids[-1], *request.drafts] for request in self.requests]
        positions = positions_of(self.requests)
        if not (launching := self._launching):
            clock.lend_deferred()
        with clock.device("forward"):
            logits = launching.launch(tokens) if launching else self.runtime.forward(tokens)
        if self.masks and self.speculator:
            with clock.host("grammar_rollback"):
                self.masks.begin(self.requests)
        if isinstance(logits, Tensor):
            return logits, positions
        self._compute_masks(positions, clock)
        clock.lend_deferred()
        with clock.device("forward"):
            values, done_ns = logits.result()
        clock.hide_mask_until(done_ns)
        return values, positions

    def bring_to_sampler(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        """Moves the logits to the sampler's device, or copies them for the helper thread."""
        if clock.helper:
            with clock.host("probe"):
                # Otherwise it could slow a later stage down.
                clock.helper.finish()
                # The next forward pass overwrites them, while the helper may still be reading.
                return torch.from_numpy(logits.numpy().copy())
        if logits.is_cpu or self.sampler.device.type != "cpu":
            return logits
        self._compute_masks(positions, clock)
        # Another's sampler would not have made this copy, unless for stages that are the host's.
        is_for_the_profiler = self.sampler.is_basic and not self.sampler.is_ours
        with clock.device("probe" if is_for_the_profiler else "sampling"):
            logits = download(logits)
        clock.wait()
        return logits

    def _compute_masks(self, positions: list[Position], clock: Clock) -> None:
        """Before the host waits for the forward pass, which then hides them."""
        if self.masks and self.masks_first:
            with clock.host("grammar_mask"):
                self.masks.compute(positions)

    def emit(self, positions: list[Position], selection: Selection) -> list[int]:
        """Give each request its tokens, up to the first that is no draft. Returns their rows."""
        rows, is_open = [], False
        for row, (position, token) in enumerate(
            zip(positions, selection.tokens.tolist(), strict=True)
        ):
            request, draft = position.request, position.draft
            if position.depth and (not is_open or request.finish_reason):
                continue
            if self.masks and token == NO_TOKEN:
                self.masks.explain_dead_end(position)
            if draft is not None and token >= 0 and not position.error:
                position.origin = self._judge(position, token, selection, row)
                token = draft if position.origin == Origin.RELAXED else token
            request.append(token, position.error)
            is_open = token == draft
            if not request.error:
                rows.append(row)
        return rows

    def settle(self, emitted: list[Position], prefill: bool, clock: Clock) -> None:
        """Forget the drafts that were not accepted, and give each grammar its new token."""
        last = {position.request.index: position for position in emitted}
        if self.speculator and not prefill:
            counts = [
                last[request.index].depth + 1 if request.index in last else 1
                for request in self.requests
            ]
            with clock.host("rollback"):
                fed = (len(request.drafts) + 1 for request in self.requests)
                self.runtime.rewind([read - count for read, count in zip(fed, counts, strict=True)])
                self.speculator.settle(self.requests, counts)
            if self.masks:
                with clock.host("grammar_rollback"):
                    self.masks.roll_back(list(last.values()))
        if self.masks:
            with clock.host("grammar_advance"):
                self.masks.advance([position.request for position in last.values()])

    def drop_finished(self, clock: Clock) -> None:
        for row in reversed(range(len(self.requests))):
            if self.requests[row].finish_reason:
                with clock.device("forward"):
                    self.runtime.release(row)
                if self.speculator:
                    with clock.device("draft"):
                        self.speculator.release(row)
                self.requests[row] = self.requests[-1]
                self.requests.pop()

    def _judge(self, position: Position, token: int, selection: Selection, row: int) -> Origin:
        if token == position.draft:
            return Origin.ACCEPTED
        if self.masks and not self.masks.takes_draft(position):
            return Origin.CORRECTED_BY_GRAMMAR
        close = selection.close_enough is not None and selection.close_enough[row]
        return Origin.RELAXED if close else Origin.CORRECTED
