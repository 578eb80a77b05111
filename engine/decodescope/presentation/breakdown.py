"""Where the requests' time went, in words."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.breakdown.breakdown import totals
from decodescope.analysis.breakdown.causes import CAUSES
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.latency import ended_well
from decodescope.analysis.requests.turns import times_since_parents
from decodescope.formatting import format_duration, format_percent
from decodescope.presentation.blocks import Block, Grid, Passage
from decodescope.session.session import Session

_NEGLIGIBLE, _NOTABLE, _MOSTLY = 0.001, 0.1, 0.5
_NOTICED_MS = 50
_EXPECTED = ("prefill", "reasoning", "decode", "profiler", "unexplained")


def describe_the_time(session: Session) -> str:
    """The largest cause beyond the work that every request needs, or else the largest of all."""
    if not (parts := totals(session)):
        return ""
    notable = (one for one in parts if one not in _EXPECTED and parts[one].share >= _NOTABLE)
    cause = next(notable, next(iter(parts)))
    (label, _, phrase), (part_ms, share, is_estimate) = CAUSES[cause], parts[cause]
    ended = len(session.tables["results"])
    return (
        f"{'About ' * is_estimate}{format_duration(part_ms)} of {format_duration(part_ms / share)} "
        f"went to {phrase or label[0].lower() + label[1:]}"
        + (f", summed over {ended:,} requests" if ended > 1 else "")
    )


def breakdown_blocks(session: Session) -> Iterator[Block]:
    rows = [
        [
            CAUSES[cause].label + (" (estimated)" if total.is_estimate else ""),
            format_duration(total.ms),
            format_percent(total.share),
        ]
        for cause, total in totals(session).items()
        if total.share >= _NEGLIGIBLE
    ]
    if not rows:
        return
    if session.info.recorded_at and (own_ms := float(np.nansum(times_since_parents(session)))):
        rows.append(["Besides: the application, between turns", format_duration(own_ms), ""])
    yield Passage(title="Where the time went")
    yield Grid(["Summed over the requests", "time", "share"], rows)


def heading_of(finding: Finding) -> str:
    cost = f" ({format_duration(finding.cost_ms)})" if finding.cost_ms else ""
    return finding.title + cost


def with_no_findings(session: Session) -> str:
    is_whole = session.outcome.status == "finished" and len(session.requests)
    unseen = totals(session).get("unexplained")
    if session.info.server and unseen and unseen.share > _MOSTLY:
        return "No findings, but most of the time is unexplained."
    stalled = totals(session).get("stalled")
    if stalled and stalled.share > _NOTABLE and stalled.ms > _NOTICED_MS:
        return f"No findings, but {format_percent(stalled.share)} of the time went to stalls."
    if is_whole and ended_well(session).all():
        return "No findings. The run looks healthy, though the answers' quality is not judged."
    return "No findings."
