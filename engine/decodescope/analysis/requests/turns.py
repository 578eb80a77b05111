"""What lies between the turns of a conversation: the application's time, and its tools."""

from collections import Counter

import msgspec
import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.requests.queueing import lifetimes
from decodescope.analysis.requests.responses import response_column
from decodescope.analysis.statistics import Times
from decodescope.session.session import Session, cached


@cached
def times_since_parents(session: Session) -> Times:
    """From the end of the turn before, or of the last try, to each request's arrival."""
    (arrivals, ends, _), before = lifetimes(session), _predecessors(session)
    ends = np.fmax(ends, response_column(session, "ended_ms"))
    return np.where(before >= 0, np.maximum(arrivals - ends[before], 0), np.nan)


@cached
def _predecessors(session: Session) -> NDArray[np.intp]:
    """Each request's parent; or, if that has gone on before, the request that did so last."""
    parents = session.requests["parent"]
    order, before = np.argsort(parents, kind="stable"), parents.astype(np.intp)
    is_again = (np.diff(parents[order]) == 0) & (parents[order[1:]] >= 0)
    before[order[1:][is_again]] = order[:-1][is_again]
    return before


def tool_calls(session: Session, request: int) -> list[tuple[int, str]]:
    """Each call in a server's output: the byte at which it begins, and the tool's name."""
    return read_calls(session.text_in("responses", "calls", request))


def read_calls(text: bytes) -> list[tuple[int, str]]:
    try:
        return msgspec.json.decode(text or b"[]", type=list[tuple[int, str]])
    except ValueError:
        return []


def tools_before(session: Session, request: int) -> str:
    """The names of those that the turn before it called."""
    parent = int(session.requests["parent"][request])
    is_next = parent >= 0 and _predecessors(session)[request] == parent
    names = (name for _, name in tool_calls(session, parent)) if is_next else ()
    return ", ".join(dict.fromkeys(names))


def time_by_tool(session: Session) -> list[tuple[str, int, float]]:
    """The tools, how many pauses followed them and their total, the longest first.

    The pauses that followed no call have an empty name.
    """
    times, counts, totals = times_since_parents(session), Counter[str](), dict[str, float]()
    for request in np.flatnonzero(~np.isnan(times)).tolist():
        counts[name := tools_before(session, request)] += 1
        totals[name] = totals.get(name, 0) + float(times[request])
    return sorted(((name, counts[name], totals[name]) for name in totals), key=lambda row: -row[2])
