"""Finds text in a run's outputs."""

import numpy as np
from numpy.typing import NDArray

from decodescope.session.session import Session, cached

_MAX_MATCHES = 10_000


def search(session: Session, text: str) -> list[int]:
    """The token in which each match begins, request by request. ASCII letters match in any case."""
    order, starts, whole = _outputs(session)
    wanted = text.encode(errors="replace").lower()
    matches: list[int] = []
    at = whole.find(wanted) if wanted else -1
    while at >= 0 and len(matches) < _MAX_MATCHES:
        matches.append(at)
        at = whole.find(wanted, at + len(wanted))
    first, last = (
        order[starts.searchsorted(np.add(matches, offset), "right") - 1]
        for offset in (0, len(wanted) - 1)
    )
    owners = session.tokens["request"]
    return list(dict.fromkeys(first[owners[first] == owners[last]].tolist()))


@cached
def _outputs(session: Session) -> tuple[NDArray[np.intp], NDArray[np.int64], bytes]:
    """The tokens in the order of their requests, where each begins, and all their text."""
    order = session.tokens_by_request.order
    ids, ends = session.tokens["id"][order], session.tables["vocabulary"]["end"]
    lengths = np.diff(ends, prepend=0)[ids]
    starts = lengths.cumsum() - lengths
    sources = np.repeat(ends[ids] - lengths - starts, lengths) + np.arange(lengths.sum())
    return order, starts, session.tables["vocabulary_bytes"]["byte"][sources].tobytes().lower()
