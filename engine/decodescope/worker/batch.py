"""The requests being decoded, each in one row of the runtime."""

from dataclasses import dataclass, field

from torch import Tensor

from decodescope.worker.grammars.masks import Masks
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.strategies import Strategy


@dataclass
class Batch:
    runtime: Runtime
    slots: int
    choose: Strategy
    masks: Masks | None
    requests: list[Request] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.requests) == self.slots

    @property
    def has_unfinished(self) -> bool:
        return any(not request.finish_reason for request in self.requests)

    def admit(self, request: Request) -> Tensor:
        self.requests.append(request)
        return self.runtime.admit(request.prompt_ids)

    def forward(self) -> Tensor:
        return self.runtime.forward([request.token_ids[-1] for request in self.requests])

    def drop_finished(self) -> None:
        for row in reversed(range(len(self.requests))):
            if self.requests[row].finish_reason:
                self.runtime.release(row)
                self.requests[row] = self.requests[-1]
                self.requests.pop()
