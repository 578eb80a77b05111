"""A position in a request's output, at which this step may choose a token."""

from dataclasses import dataclass
from typing import NamedTuple

from decodescope.sampling.params import History
from decodescope.session.records import GrammarCheck, Origin, Table
from decodescope.worker.requests.request import RunningRequest

# A position's uniforms are two for its draws, one for its draft, and one to accept that.
DRAFT, ACCEPT = 2, 3


class StageTrace(NamedTuple):
    """What the sampler's stages were given at a position, and how long each took."""

    logits: Table
    history: History
    times_ns: dict[str, int]


@dataclass(eq=False)
class Position:
    request: RunningRequest
    # How many of the request's drafts come before it. It counts only if they are all accepted.
    depth: int = 0
    mask_us: float = 0
    check: GrammarCheck = GrammarCheck.NONE
    origin: Origin = Origin.PLAIN
    # Whether a grammar would let the output end here; known only where that matters.
    may_end: bool = True
    # Whether the grammar was still waiting for the text that it starts after.
    is_free: bool = False
    error: str = ""
    # Set where the sampler's stages ran one at a time.
    trace: StageTrace | None = None
    _draws: int = 0

    def __post_init__(self) -> None:
        self.index = len(self.request.token_ids) + self.depth

    @property
    def draft(self) -> int | None:
        drafts = self.request.drafts
        return drafts[self.depth] if self.depth < len(drafts) else None

    @property
    def is_too_early_to_end(self) -> bool:
        return self.index < self.request.spec.min_tokens

    @property
    def history(self) -> History:
        return self.request.history(self.depth)

    def uniform(self, purpose: int | None = None) -> float:
        """By default, for its next draw."""
        if purpose is None:
            purpose, self._draws = self._draws, self._draws + 1
        return float(self.request.uniforms(self.index)[purpose])


def positions_of(requests: list[RunningRequest]) -> list[Position]:
    """In the order of the runtime's logits."""
    return [
        Position(request, depth) for request in requests for depth in range(len(request.drafts) + 1)
    ]
