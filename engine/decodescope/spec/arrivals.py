"""When a run's requests are due."""

import numpy as np

from decodescope.spec.run_spec import RunSpec


def arrival_times(spec: RunSpec, count: int) -> list[float]:
    """In milliseconds. Under a fixed concurrency, only of those that need not wait for an end."""
    times = np.zeros(min(spec.concurrency or count, count))
    if spec.rate:
        # Its own stream, apart from each request's.
        random = np.random.default_rng([spec.sampling.seed, 1])
        times[1:] = random.exponential(1000 / spec.rate, len(times[1:])).cumsum()
    return list(times.tolist())
