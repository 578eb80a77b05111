"""Finds the steps that stand out."""

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.session.session import Session, cached

_DEVIATIONS, _TIMES_THE_MEDIAN = 8, 1.5


@cached
def outliers(session: Session) -> NDArray[np.intp]:
    """The decode steps that stand out in their whole time, their sampling or their grammar."""
    steps = decode_steps(session)
    stands_out = np.zeros(len(steps), bool)
    for stage in ("total", "sampling", "grammar"):
        if np.isnan(times := stage_times(steps, stage)).all():
            continue
        median = np.median(known := times[~np.isnan(times)])
        deviation = np.median(np.abs(known - median))
        stands_out |= times > max(median + _DEVIATIONS * deviation, _TIMES_THE_MEDIAN * median)
    return np.flatnonzero(session.steps["prefill"] == 0)[stands_out]
