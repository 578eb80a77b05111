"""The requests being decoded, each in one row of the runtime."""

from dataclasses import dataclass, field

from torch import Tensor

from decodescope.records import Origin
from decodescope.worker.clock import Clock
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.place import Place
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.samplers.ours import NO_TOKEN
from decodescope.worker.speculator import Speculator
from decodescope.worker.strategies import Choice, Strategy


@dataclass
class Batch:
    runtime: Runtime
    slots: int
    choose: Strategy
    masks: Masks | None
    speculator: Speculator | None
    requests: list[Request] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.requests) == self.slots

    @property
    def has_unfinished(self) -> bool:
        return any(not request.finish_reason for request in self.requests)

    def admit(self, request: Request, clock: Clock) -> Tensor:
        self.requests.append(request)
        with clock.device("forward"):
            logits = self.runtime.admit(request.prompt_ids, rewindable=bool(self.speculator))
        if self.speculator:
            with clock.device("draft"):
                self.speculator.admit(request)
        if self.masks:
            with clock.host("grammar_advance"):
                self.masks.start(request)
        return logits

    def forward(self, clock: Clock) -> Tensor:
        """The logits after each request's last token, and after each of its drafts."""
        if self.speculator:
            with clock.device("draft"):
                self.speculator.draft(self.requests)
        with clock.device("forward"):
            logits = self.runtime.forward([[it.token_ids[-1], *it.drafts] for it in self.requests])
        if self.masks and self.speculator:
            with clock.host("grammar_rollback"):
                self.masks.begin(self.requests)
        return logits

    def emit(self, places: list[Place], choice: Choice) -> list[int]:
        """Give each request its tokens, up to the first that is no draft. Returns their rows."""
        rows, is_open = [], False
        for row, (place, token) in enumerate(zip(places, choice.tokens.tolist(), strict=True)):
            request, draft = place.request, place.draft
            if place.depth and (not is_open or request.finish_reason):
                continue
            if self.masks and token == NO_TOKEN:
                self.masks.explain_dead_end(place)
            if draft is not None and token >= 0 and not place.error:
                place.origin = self._judge(place, token, choice, row)
                token = draft if place.origin == Origin.RELAXED else token
            request.append(token, place.error)
            is_open = token == draft
            if not request.error:
                rows.append(row)
        return rows

    def settle(self, emitted: list[Place], prefill: bool, clock: Clock) -> None:
        """Forget the drafts that were not accepted, and give each grammar its new token."""
        last = {place.request.index: place for place in emitted}
        if self.speculator and not prefill:
            counts = [last[it.index].depth + 1 if it.index in last else 1 for it in self.requests]
            with clock.host("rollback"):
                fed = (len(request.drafts) + 1 for request in self.requests)
                self.runtime.rewind([all_ - kept for all_, kept in zip(fed, counts, strict=True)])
                self.speculator.settle(self.requests, counts)
            if self.masks:
                with clock.host("grammar_rollback"):
                    self.masks.roll_back(list(last.values()))
        if self.masks:
            with clock.host("grammar_advance"):
                self.masks.advance([place.request for place in last.values()])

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

    def _judge(self, place: Place, token: int, choice: Choice, row: int) -> Origin:
        if token == place.draft:
            return Origin.ACCEPTED
        if self.masks and not self.masks.takes_draft(place):
            return Origin.CORRECTED_BY_GRAMMAR
        close = choice.close_enough is not None and choice.close_enough[row]
        return Origin.RELAXED if close else Origin.CORRECTED
