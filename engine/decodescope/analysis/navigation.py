"""Finds places in a run: its outliers, and its text."""

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.stages import decode_steps, stage_times
from decodescope.session.memory import Session, once

_DEVIATIONS, _TIMES_THE_MEDIAN = 8, 1.5
_MOST_MATCHES = 10_000


@once
def outliers(session: Session) -> NDArray[np.intp]:
    """The decode steps that stand out in their whole time, their sampling or their grammar."""
    steps = decode_steps(session)
    stands_out = np.zeros(len(steps), bool)
    for stage in ("total", "sampling", "grammar") if len(steps) else ():
        median = np.median(times := stage_times(steps, stage))
        deviation = np.median(np.abs(times - median))
        stands_out |= times > max(median + _DEVIATIONS * deviation, _TIMES_THE_MEDIAN * median)
    return np.flatnonzero(session.steps["prefill"] == 0)[stands_out]


def search(session: Session, text: str) -> list[int]:
    """The token in which each match begins, request by request. ASCII letters match in any case."""
    order, starts, whole = _outputs(session)
    wanted = text.encode(errors="replace").lower()
    found: list[int] = []
    at = whole.find(wanted) if wanted else -1
    while at >= 0 and len(found) < _MOST_MATCHES:
        found.append(at)
        at = whole.find(wanted, at + len(wanted))
    first, last = (
        order[starts.searchsorted(np.add(found, it), "right") - 1] for it in (0, len(wanted) - 1)
    )
    owners = session.tokens["request"]
    return list(dict.fromkeys(first[owners[first] == owners[last]].tolist()))


@once
def _outputs(session: Session) -> tuple[NDArray[np.intp], NDArray[np.int64], bytes]:
    """The tokens in the order of their requests, where each begins, and all their text."""
    order = np.argsort(session.tokens["request"], kind="stable")
    ids, ends = session.tokens["id"][order], session.tables["vocabulary"]["end"]
    lengths = np.diff(ends, prepend=0)[ids]
    starts = lengths.cumsum() - lengths
    sources = np.repeat(ends[ids] - lengths - starts, lengths) + np.arange(lengths.sum())
    return order, starts, session.tables["vocabulary_bytes"]["byte"][sources].tobytes().lower()
