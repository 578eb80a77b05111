"""When each request arrives, and which is next."""

import math
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush

from decodescope.spec.arrivals import arrival_times
from decodescope.spec.groups.prompts import why_no_next_turn
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.tokenization.encoding import Encoded, Encoder


class Arrivals:
    """First come, first served. A request is made only when its turn comes, to keep memory flat.

    A later turn of a conversation is encoded when the one before it ends, and takes the place of
    its provisional entry in `prompts`.
    """

    def __init__(
        self,
        spec: RunSpec,
        prompts: list[Encoded],
        make: Callable[[int, Encoded], RunningRequest],
        encoder: Encoder,
    ) -> None:
        self._prompts, self._make, self._encoder = prompts, make, encoder
        self._think_ms = 1000 * spec.think_time
        firsts = [index for index, one in enumerate(prompts) if not (one.error or one.follows)]
        at_first = spec.concurrency or len(firsts)
        times = arrival_times(spec).tolist() if spec.is_open_loop else [0.0] * len(prompts)
        # A heap of each request's time and its index.
        self._due = sorted((times[index], index) for index in firsts[:at_first])
        # Under a fixed concurrency, each conversation that ends brings one of these.
        self._waiting = deque(firsts[at_first:])

    def __bool__(self) -> bool:
        return bool(self._due)

    @property
    def next_ms(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def take(self) -> RunningRequest:
        arrival_ms, index = heappop(self._due)
        request = self._make(index, self._prompts[index])
        request.arrival_ms = arrival_ms
        return request

    def end(self, requests: list[RunningRequest], now_ms: float) -> list[RunningRequest]:
        """Returns the later turns that these have settled: each has its prompt, or has failed."""
        settled = []
        for request in requests:
            if not request.finish_reason:
                continue
            settled += self._settle_later_turns(request)
            if self._is_continued(request.index):
                heappush(self._due, (now_ms + self._think_ms, request.index + 1))
            elif self._waiting:
                heappush(self._due, (now_ms, self._waiting.popleft()))
        return settled

    def _is_continued(self, index: int) -> bool:
        following = self._prompts[index + 1 : index + 2]
        return any(prompt.follows and not prompt.error for prompt in following)

    def _settle_later_turns(self, request: RunningRequest) -> list[RunningRequest]:
        settled, index, has_failed = [], request.index, bool(request.error)
        while self._is_continued(index) and (prompt := self._prompts[index := index + 1]).room:
            if has_failed:
                prompt = prompt._replace(error=why_no_next_turn(has_failed))
            else:
                prompt = self._encoder.next_turn(
                    index, request.text.decode(errors="replace"), prompt
                )
            self._prompts[index] = prompt
            settled.append(turn := self._make(index, prompt))
            if not (has_failed := bool(prompt.error)):
                break
            turn.fail(prompt.error)
        return settled
