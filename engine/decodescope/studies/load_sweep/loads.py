"""Chooses each next load from what the runs so far have shown, and from the time that is left.

The search sends one request at a time, and then raises the concurrency until the throughput levels
off. Rates below that capacity follow: by bisection if there are limits, or else at fixed shares. It
tries fewer rates if each would be too short to reach a steady state.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_duration
from decodescope.studies.load_sweep.points import has_reached_capacity, highest_throughput
from decodescope.studies.load_sweep.result import ENOUGH_REQUESTS, PLATEAU, LoadPoint
from decodescope.studies.load_sweep.spec import LoadSpec

SEARCHED_CONCURRENCY = 1024
# A warm-up, a steady part and a drain.
_MIN_WAVES = 3
_MIN_REQUESTS_AT_A_RATE = 8
# Shares of the time limit: the least that is kept for rates, and what one concurrency should take.
_RATES_SHARE, _CONCURRENCY_SHARE = 0.2, 0.04
# The most that one request at a time may take of it.
_ALONE_SHARE = 0.25
_CONVERSATIONS_A_LOAD, _LOADS_A_SEARCH = 2.5, 5
_REQUESTS_TO_REFINE = 20
_BISECTIONS = 5
# Shares of the capacity, in the order in which they matter if there is no time for all.
_CURVE = (0.8, 0.5, 0.95)
_STEPS_TO_THE_ERRORS = 3
# A whole search takes about as long as so many requests, one after another.
_TIME_IN_REQUESTS = 60


class Load(NamedTuple):
    requests: int
    # After which it is cut off.
    seconds: float
    # With neither, the prompts arrive at their own timestamps.
    rate: float | None = None
    concurrency: int | None = None


class Loads:
    """`points` grows between one load and the next."""

    def __init__(
        self,
        points: list[LoadPoint],
        seconds_left: Callable[[], float],
        turns: float = 1,
        think_time: float = 0,
    ) -> None:
        """`turns` is the mean number of requests in a conversation."""
        self._points, self._left, self._turns = points, seconds_left, turns
        # The mean pause after a request, of which a conversation's last has none.
        self._pause = think_time * (1 - 1 / turns)
        # Each user holds two conversations, so that one is measured whole.
        self._min_waves = max(_MIN_WAVES, math.ceil(2 * turns))
        self.notes: list[str] = []

    def given(self, asked: LoadSpec) -> Iterator[Load]:
        """The lightest first, so that no backlog is left over for a lighter one."""
        loads = sorted({*asked.rates, *asked.concurrencies})
        self._check_time(asked.time_limit, _CONVERSATIONS_A_LOAD * len(loads))
        for index, load in enumerate(loads):
            seconds = self._left() / (len(loads) - index)
            if asked.rates:
                yield self._at_rate(load, seconds)
            else:
                yield self._at_concurrency(int(load), seconds)._replace(seconds=seconds)

    def search(self, time_limit: float, has_limits: bool, max_concurrency: int) -> Iterator[Load]:
        self._check_time(time_limit, _CONVERSATIONS_A_LOAD * _LOADS_A_SEARCH)
        yield from self._capacity(time_limit, max_concurrency)
        yield from self._up_to_the_errors(time_limit)
        if not (capacity := highest_throughput(self._points)):
            return
        # If one request at a time misses the limits, no rate can meet them.
        if has_limits and self._points[0].within_limits is not False:
            yield from self._bisect(capacity)
        else:
            count = self._affordable(len(_CURVE), _CURVE[1] * capacity)
            for index, share in enumerate(sorted(_CURVE[:count])):
                yield self._at_rate(_rounded(share * capacity), self._left() / (count - index))
        if not any(point.offered_rate for point in self._points):
            self.notes.append("No time was left to try an arrival rate.")
        if self.notes and (alone := self._points[0].total_p50_ms):
            seconds = max(
                _TIME_IN_REQUESTS * self._turns * (alone / 1000 + self._pause), 2 * time_limit
            )
            self.notes.append(
                f"Raise the time limit to about {float(f'{seconds:.2g}'):,.0f} s, or ask for fewer "
                f"tokens: one request alone took {format_duration(alone)}."
            )

    def climb(self, concurrency: int, seconds: float, to_beat: float) -> Iterator[Load]:
        """A quick look: from this concurrency to the highest that pays, and meets any limits."""
        passed, missed = 0, math.inf
        while True:
            load = self._at_concurrency(concurrency, seconds)._replace(seconds=self._left())
            # Until a latency is known, nothing says how many requests fit.
            first = concurrency * self._min_waves + ENOUGH_REQUESTS
            yield load if self._points else load._replace(requests=first)
            last, earlier = self._points[-1], self._points[:-1]
            if meets_the_limits(last):
                before = max((one.requests_per_second or 0 for one in earlier), default=0)
                if missed == math.inf and (last.requests_per_second or 0) < PLATEAU * before:
                    return
                passed = concurrency
            elif PLATEAU * (last.requests_per_second or 0) < to_beat:
                # Less load would give no more.
                return
            else:
                missed = concurrency
            if missed - passed <= max(1, passed / 2) or passed >= SEARCHED_CONCURRENCY:
                return
            concurrency = 2 * passed if missed == math.inf else round((passed + missed) / 2)

    def _check_time(self, time_limit: float, conversations: float) -> None:
        """A load that ends sooner has seen only the burst of first turns."""
        if time_limit < (needed := conversations * self._turns * self._pause):
            raise DecodescopeError(
                f"With this think time, the sweep needs at least {math.ceil(needed):,} s. Raise "
                "the time limit, or shorten the think time."
            )

    def _capacity(self, time_limit: float, max_concurrency: int) -> Iterator[Load]:
        # Later loads are judged against this one, and prompts can differ much in length.
        yield Load(ENOUGH_REQUESTS + _MIN_WAVES - 1, _ALONE_SHARE * time_limit, concurrency=1)
        alone, concurrency = self._latency(), 1
        while concurrency < max_concurrency and not has_reached_capacity(self._points):
            last = self._points[-1]
            if not last.requests_per_second or last.has_many_errors:
                return
            # In long strides, until the latency shows that the server is getting busy.
            stride = 4 if self._latency() < 1.3 * alone else 2
            spare = self._left() - _RATES_SHARE * time_limit
            if self._min_waves * self._wave(1 if stride == 4 else 1.5) > spare:
                self.notes.append("The time ran out before the throughput levelled off.")
                return
            concurrency = min(concurrency * stride, max_concurrency)
            load = self._at_concurrency(concurrency, _CONCURRENCY_SHARE * time_limit)
            yield load._replace(seconds=max(spare, 0.7 * self._left()))

    def _up_to_the_errors(self, time_limit: float) -> Iterator[Load]:
        """A long stride may have gone from a server that idles to one that refuses requests."""
        *earlier, last = self._points
        if not earlier or not last.has_many_errors:
            return
        served, refused = earlier[-1].concurrency or 1, last.concurrency or 1
        for _ in range(_STEPS_TO_THE_ERRORS):
            middle, spare = (
                round(math.sqrt(served * refused)),
                self._left() - _RATES_SHARE * time_limit,
            )
            if middle in (served, refused) or self._min_waves * self._wave() > spare:
                return
            load = self._at_concurrency(middle, _CONCURRENCY_SHARE * time_limit)
            yield load._replace(seconds=spare)
            served, refused = (
                (served, middle) if self._points[-1].has_many_errors else (middle, refused)
            )

    def _bisect(self, capacity: float) -> Iterator[Load]:
        low, high, rate = 0.0, capacity, 0.75 * capacity
        for step in range(_BISECTIONS):
            # Once a rate has passed, the steps are too fine to leave to one burst in a short run.
            requests = _REQUESTS_TO_REFINE if low else _MIN_REQUESTS_AT_A_RATE
            if not (count := self._affordable(_BISECTIONS - step, rate, requests)):
                return
            yield self._at_rate(_rounded(rate), self._left() / count)
            low, high = (rate, high) if self._points[-1].within_limits else (low, rate)
            rate = (low + high) / 2

    def _affordable(self, most: int, rate: float, requests: int = _MIN_REQUESTS_AT_A_RATE) -> int:
        """How many runs at about this rate still fit, each long enough to settle."""
        alone = min(point.total_p50_ms or math.inf for point in self._points) / 1000
        span = (self._turns - 1) * alone + self._turns * self._pause
        least = max(6 * alone, requests / rate + 2 * alone) + 2 * span
        return min(most, int(self._left() / least))

    def _latency(self) -> float:
        """In seconds, in the latest run that shows it."""
        known = [point.total_p50_ms for point in self._points if point.total_p50_ms]
        return known[-1] / 1000 if known else 0

    def _wave(self, slowdown: float = 1) -> float:
        """In seconds, from one request of a user's to the next."""
        return slowdown * self._latency() + self._pause

    def _at_rate(self, rate: float, seconds: float) -> Load:
        calm = [point.total_p50_ms for point in self._points if point.total_p50_ms]
        drain = min(
            max(2 * min(calm, default=1000 * seconds) / 1000, 0.1 * seconds), 0.25 * seconds
        )
        return Load(
            max(math.ceil(2 * self._turns), 1 + round(rate * (seconds - drain))), seconds, rate=rate
        )

    def _at_concurrency(self, concurrency: int, seconds: float) -> Load:
        """As many waves as fit if the latency stays as it was. If it rises, time cuts them off."""
        waves = math.ceil(seconds / (self._wave() or seconds / 200))
        return Load(concurrency * max(self._min_waves, waves), seconds, concurrency=concurrency)


def meets_the_limits(point: LoadPoint) -> bool:
    """With no limits, a load meets them if its requests succeed."""
    return bool(point.goodput) and point.goodput == point.requests_per_second and not point.errors


def _rounded(rate: float) -> float:
    return max(0.001, float(f"{rate:.3g}"))
