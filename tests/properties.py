"""What the seeded property tests share."""

import numpy as np
from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def random_rows(dtype, count, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)
