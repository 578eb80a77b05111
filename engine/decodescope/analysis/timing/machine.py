"""What the machine did to a run: stalls and memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.session.records import Table
from decodescope.session.session import Session, cached
from decodescope.session.stages import STALL_CAUSES

# Nearly every step waits some microseconds for a core.
_MIN_WAIT_MS = 0.1
_MIN_WAIT_SHARE = 0.02


class Memory(NamedTuple):
    used_bytes: int | None
    cache_bytes: int | None
    cache_reserved_bytes: int | None


def marks(steps: Table) -> dict[str, NDArray[np.bool_]]:
    """For each cause of a stall, which steps it touched."""
    least = {"descheduled": np.maximum(_MIN_WAIT_MS, _MIN_WAIT_SHARE * steps["total_ms"])}
    return {cause: steps[f"{cause}_ms"] > least.get(cause, 0) for cause in STALL_CAUSES}


@cached
def mark_counts(session: Session) -> dict[str, int | None]:
    """None for a cause that this system does not tell."""
    return {
        cause: None if np.isnan(session.steps[f"{cause}_ms"]).all() else int(marked.sum())
        for cause, marked in marks(session.steps).items()
    }


def peak_memory(session: Session) -> Memory:
    samples = session.tables["memory"]
    return Memory(*(int(samples[name].max()) if len(samples) else None for name in Memory._fields))
