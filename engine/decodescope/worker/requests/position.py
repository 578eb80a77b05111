"""A position in a request's output, at which this step may choose a token."""

from dataclasses import dataclass

import numpy as np

from decodescope.session.records import GrammarCheck, Origin, Table
from decodescope.worker.requests.request import Request

# A position's uniforms are two for its draws, one for its draft, and one to accept that.
DRAFT, ACCEPT = 2, 3


@dataclass(eq=False)
class Position:
    request: Request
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
    def seen_ids(self) -> Table:
        request, drafts = self.request, self.request.drafts[: self.depth]
        if window := request.spec.sampling.repeat_last_n:
            start = max(0, len(request.prompt_ids) + len(request.token_ids) - window)
            return np.array((request.tokens_from(start) + drafts)[-window:], int)
        return np.append(request.seen_ids, drafts).astype(int)

    def uniform(self, purpose: int | None = None) -> float:
        """By default, for its next draw."""
        if purpose is None:
            purpose, self._draws = self._draws, self._draws + 1
        return float(self.request.uniforms(self.index)[purpose])


def positions_of(requests: list[Request]) -> list[Position]:
    """In the order of the runtime's logits."""
    return [
        Position(request, depth) for request in requests for depth in range(len(request.drafts) + 1)
    ]
