"""What the drafts achieved, from those that were really made."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.statistics import Times
from decodescope.session.records import Origin, Table
from decodescope.session.session import Session, cached


class Acceptance(NamedTuple):
    draft_length: int
    rounds: int
    drafted: int
    accepted: int
    acceptance_rate: float | None
    acceptance_length: float | None
    # For each position i, the share of all rounds that accepted more than i drafts.
    per_position: list[float]
    # How many rounds accepted 0, 1, 2, … drafts.
    histogram: list[int]
    rejected_by_grammar: int
    rejected_by_model: int
    # Rounds whose drafts were copied from the text.
    copied_rounds: int
    accepted_by_relaxing: int
    distribution_changed: bool


@cached
def acceptance(session: Session) -> Acceptance | None:
    draft, settings = session.info.draft, session.info.spec.speculation
    if not draft or not settings:
        return None
    rounds = session.tables["rounds"]
    count, drafted, accepted = (
        len(rounds),
        int(rounds["drafted"].sum()),
        int(rounds["accepted"].sum()),
    )
    histogram = np.bincount(rounds["accepted"], minlength=draft.length + 1)
    origins = np.bincount(session.tokens["origin"], minlength=len(Origin)).tolist()
    return Acceptance(
        draft_length=draft.length,
        rounds=count,
        drafted=drafted,
        accepted=accepted,
        acceptance_rate=accepted / drafted if drafted else None,
        acceptance_length=1 + accepted / count if count else None,
        per_position=(1 - histogram.cumsum()[:-1] / count).tolist() if count else [],
        histogram=histogram.tolist(),
        rejected_by_grammar=origins[Origin.CORRECTED_BY_GRAMMAR],
        rejected_by_model=origins[Origin.CORRECTED],
        copied_rounds=int(rounds["copied"].sum()),
        accepted_by_relaxing=origins[Origin.RELAXED],
        distribution_changed=settings.relaxed,
    )


def by_request(session: Session) -> dict[str, Times]:
    """One value a request. NaN for one that has had no round, and for a rate with no draft."""
    table = session.tables["rounds"]
    rounds, drafted, accepted = (
        np.bincount(table["request"], weights, len(session.requests)).astype(float)
        for weights in (None, table["drafted"], table["accepted"])
    )
    drafted[rounds == 0] = accepted[rounds == 0] = rounds[rounds == 0] = np.nan
    return {
        "rounds": rounds,
        "drafted": drafted,
        "accepted": accepted,
        "acceptance_rate": accepted / np.where(drafted > 0, drafted, np.nan),
        "acceptance_length": 1 + accepted / rounds,
    }


def rejected_drafts(session: Session, request: int, steps: Table) -> dict[int, Table]:
    """For each of these steps in which it lost drafts: the rejected one, and those after it."""
    rounds = session.tables["rounds"]
    ends = rounds["drafted"].cumsum(dtype=int)
    own = np.flatnonzero((rounds["request"] == request) & (rounds["drafted"] > rounds["accepted"]))
    own = own[np.isin(rounds["step"][own], steps)]
    starts = ends[own] - (rounds["drafted"] - rounds["accepted"])[own]
    ids = session.tables["drafts"]["id"]
    return {
        int(step): ids[start:end]
        for step, start, end in zip(rounds["step"][own], starts, ends[own], strict=True)
    }
