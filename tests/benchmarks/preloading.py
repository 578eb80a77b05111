"""How much sooner the example's first run begins, when the engine starts as the user reads."""

import statistics
import time

from benchmarks.common import SCRATCH, Row
from decodescope.backends.local.engine import Engine
from decodescope.spec.resolving import make_spec

_READING_SECONDS = 10


def _seconds_to_a_token(is_preloaded, device):
    spec = make_spec({"prompt": "Name a soup.", "max_tokens": 1, "device": device})
    with Engine() as engine:
        if is_preloaded:
            engine.preload()
            time.sleep(_READING_SECONDS)
        start = time.perf_counter()
        engine.run(spec, SCRATCH / "preloading.h5", overwrite=True)
        return time.perf_counter() - start


def rows(device):
    pairs = [[_seconds_to_a_token(early, device) for early in (False, True)] for _ in range(3)]
    cold, early = map(statistics.median, zip(*pairs, strict=True))
    yield Row(
        f"Run to the first token, {_READING_SECONDS} s after the window opened",
        "sooner than a cold start",
        f"{early:.1f} s, against {cold:.1f} s",
        early < cold,
    )
