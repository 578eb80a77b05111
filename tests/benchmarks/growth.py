"""Whether a token costs more in a long run. A tiny model leaves our own costs in plain sight."""

import numpy as np

import tiny
from benchmarks.common import SCRATCH, Row, alternate, ratio, record, spec_for
from decodescope.analysis.timing.stages import decode_steps
from decodescope.backends.local.engine import Engine

_SHORT, _LONG = 400, 4000


def rows(device):
    folder = tiny.save(SCRATCH / "tiny")
    short, long = (
        spec_for(device, model=folder, random_weights=False, max_tokens=count)
        for count in (_SHORT, _LONG)
    )
    with Engine() as engine:
        sides = alternate(lambda: record(engine, long), lambda: record(engine, short), pairs=6)
    figure = f"At {_LONG:,} tokens against {_SHORT}"
    for name, measure in (
        ("a step but for its forward pass", _own_ms),
        ("the engine's memory but for its cache", _own_bytes),
    ):
        change = ratio(*([measure(session) for session in side] for side in sides))
        yield Row(
            f"{figure}: {name}", "flat (within 5%)", change.percent(), change.within(high=1.05)
        )


def _own_ms(session):
    steps = decode_steps(session)
    return np.mean(steps["total_ms"] - steps["forward_ms"] - steps["stalled_ms"])


def _own_bytes(session):
    last = session.tables["memory"][-1]
    return last["used_bytes"] - last["cache_reserved_bytes"]
