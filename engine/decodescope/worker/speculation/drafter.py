"""What the decode loop needs of a drafter."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.requests.request import RunningRequest

# From each row's logits to its next draft. After the last call, the requests have their drafts.
Pick: TypeAlias = Callable[[Tensor], Tensor]


class Drafter(Protocol):
    """Holds one row a request, in the order of the runtime's rows."""

    def admit(self, request: RunningRequest) -> None:
        """The target has just read its prompt."""

    def draft(self, requests: list[RunningRequest], length: int, pick: Pick) -> None:
        """Catch up with each request's output, and call `pick` so many times."""

    def settle(self, requests: list[RunningRequest], counts: list[int]) -> None:
        """The target has checked their drafts, and each has gained so many tokens."""

    def release(self, row: int) -> None:
        """Forget a row. The last row takes its place."""

    def reset(self) -> None: ...


class Heads(NamedTuple):
    """A model's multi-token prediction heads, whichever library runs it."""

    head_count: int
    # From the target's runtime.
    make_drafter: Callable[[Runtime, RunSpec, CacheShape], Drafter]
    notes: tuple[str, ...] = ()
