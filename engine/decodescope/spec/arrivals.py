"""When a run's requests are due."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.spec.run_spec import RunSpec

Times: TypeAlias = NDArray[np.float64]


def arrival_times(spec: RunSpec) -> Times:
    """In milliseconds, with no concurrency. A later turn has NaN, since it waits for an answer."""
    follows = np.array([prompt.follows for prompt in spec.all_prompts])
    firsts, times = np.flatnonzero(~follows), np.where(follows, np.nan, 0.0)
    if spec.replay and spec.prompts:
        stamps = np.array([spec.prompts[first].timestamp_ms for first in firsts], float)
        times[firsts] = (stamps - stamps[0]) / spec.speed
        if spec.rate and times[firsts[-1]]:
            times *= 1000 * firsts[-1] / spec.rate / times[firsts[-1]]
    elif spec.rate:
        # Its own stream, apart from each request's.
        times[firsts] = poisson_times(firsts, spec.rate, [spec.sampling.seed, 1])
    return times


def poisson_times(firsts: NDArray[np.intp], rate: float, seed: list[int]) -> Times:
    """For conversations that begin with these requests. The rate counts all of their turns."""
    gaps = np.random.default_rng(seed).exponential(1000 / rate, len(firsts) - 1)
    return np.append(0, (gaps * np.diff(firsts)).cumsum())
