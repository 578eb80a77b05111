"""When a run's requests are due."""

from collections.abc import Sequence

import numpy as np

from decodescope.spec.run_spec import RunSpec


def arrival_times(spec: RunSpec, requests: Sequence[int]) -> list[float]:
    """In milliseconds. Under a fixed concurrency, only of those that need not wait for an end."""
    times = np.zeros(min(spec.concurrency or len(requests), len(requests)))
    if spec.replay and spec.prompts:
        stamps = np.array([prompt.timestamp_ms for prompt in spec.prompts], float)
        times = stamps - stamps[0]
        if spec.rate and times[-1]:
            times *= 1000 * (len(times) - 1) / spec.rate / times[-1]
        times = times[list(requests)]
    elif spec.rate:
        # Its own stream, apart from each request's.
        random = np.random.default_rng([spec.sampling.seed, 1])
        times[1:] = random.exponential(1000 / spec.rate, len(times[1:])).cumsum()
    return list(times.tolist())
