"""What the drafts achieved, from those that were really made."""

from typing import Any, Literal, NamedTuple

import numpy as np

from decodescope.analysis.requests.latency import ended_well, output_lengths
from decodescope.analysis.requests.responses import counter_rise, response_column
from decodescope.analysis.statistics import Times
from decodescope.session.records import Origin, Table
from decodescope.session.session import Session, cached

_COUNTERS = ("rounds", "drafted", "accepted", "by_position")


class Acceptance(NamedTuple):
    """What a server does not report is None, or an empty list."""

    draft_length: int | None
    rounds: int | None
    drafted: int | None
    accepted: int | None
    acceptance_rate: float | None
    acceptance_length: float | None
    # For each position i, the share of all rounds that accepted more than i drafts.
    per_position: list[float]
    # How many rounds accepted 0, 1, 2, … drafts.
    histogram: list[int]
    rejected_by_grammar: int | None = None
    rejected_by_model: int | None = None
    # Rounds whose drafts were copied from the text.
    copied_rounds: int | None = None
    accepted_by_relaxing: int = 0
    distribution_changed: bool = False
    # Each round; a server's totals for each request; or its /metrics, of all its clients.
    source: Literal["rounds", "requests", "metrics"] = "rounds"


@cached
def acceptance(session: Session) -> Acceptance | None:
    draft, settings = session.info.draft, session.info.spec.speculation
    if not draft or not settings or not session.info.observed.decisions:
        return _as_reported(session)
    origins = np.bincount(session.tokens["origin"], minlength=len(Origin)).tolist()
    return _of_rounds(session.tables["rounds"], draft.length)._replace(
        rejected_by_grammar=origins[Origin.CORRECTED_BY_GRAMMAR],
        rejected_by_model=origins[Origin.CORRECTED],
        copied_rounds=int(session.tables["rounds"]["copied"].sum()),
        accepted_by_relaxing=origins[Origin.RELAXED],
        distribution_changed=settings.relaxed,
    )


def known_rounds(session: Session) -> Table:
    """Every step of llama-server's has a row, but is a round only if it speculates."""
    rounds, server = session.tables["rounds"], session.info.server
    return rounds if not server or server.speculates or rounds["drafted"].any() else rounds[:0]


def _of_rounds(rounds: Table, length: int) -> Acceptance:
    count = len(rounds)
    drafted, accepted = int(rounds["drafted"].sum()), int(rounds["accepted"].sum())
    histogram = np.bincount(rounds["accepted"], minlength=length + 1)
    return Acceptance(
        draft_length=length,
        rounds=count,
        drafted=drafted,
        accepted=accepted,
        acceptance_rate=accepted / drafted if drafted else None,
        acceptance_length=1 + accepted / count if count else None,
        per_position=(1 - histogram.cumsum()[:-1] / count).tolist() if count else [],
        histogram=histogram.tolist(),
    )


def _as_reported(session: Session) -> Acceptance | None:
    """From the most exact account that the session has."""
    if len(rounds := known_rounds(session)):
        return _of_rounds(rounds, int(rounds["drafted"].max()))
    told, metrics = session.tables["responses"], session.tables["server_metrics"]
    if (told["drafted"] > 0).any():
        totals: dict[str, Any] = {
            name: np.where((told[name] >= 0).any(0), told[name].clip(0).sum(0), np.nan)
            for name in _COUNTERS
        }
        totals["rounds"] = np.nansum(_rounds_told(session))
        return _of_totals(**totals)._replace(source="requests")
    drafts, totals = None, {name: counter_rise(session, name) for name in _COUNTERS}
    if totals["drafted"] > 0:
        later = counter_rise(session, "output_tokens") - counter_rise(session, "first_tokens")
        later = np.fmax(later, (output_lengths(session) - 1).clip(0).sum())
        totals["rounds"] = np.maximum(totals["rounds"], later - totals["accepted"])
        drafts = _of_totals(**totals)._replace(source="metrics")
    # Some give only a mean: for each request, or else lately. It is 1 with no speculation.
    means = told["acceptance_length"] if (told["acceptance_length"] > 1).any() else None
    lengths = metrics["acceptance_length"][1:] if means is None else means
    if (drafts and drafts.acceptance_length) or not (lengths > 1).any():
        return drafts
    if not drafts:
        drafts = Acceptance(None, None, None, None, None, None, [], [], source="requests")
        drafts = drafts._replace(source="metrics") if means is None else drafts
    return drafts._replace(acceptance_length=float(lengths[lengths >= 1].mean()))


def _rounds_told(session: Session) -> Times:
    """By request. vLLM counts only the steps that had a draft, and we count every decode step.

    Each step gives one token beside its accepted drafts, so the tokens show how many there were.
    """
    told, accepted = (response_column(session, name) for name in ("rounds", "accepted"))
    if np.isnan(accepted).all():
        return told
    steps = (output_lengths(session) - 1).clip(0) - np.nan_to_num(accepted)
    return np.where(ended_well(session), np.fmax(told, steps), told)


def _of_totals(rounds: Any, drafted: Any, accepted: Any, by_position: Table) -> Acceptance:
    """A total that is not known is NaN."""
    reached = by_position[~np.isnan(by_position)] if rounds > 0 else by_position[:0]
    histogram = -np.diff([rounds, *reached, 0]) if len(reached) else reached
    return Acceptance(
        draft_length=len(reached) or None,
        rounds=int(rounds) if rounds > 0 else None,
        drafted=int(drafted),
        accepted=int(accepted) if accepted >= 0 else None,
        acceptance_rate=float(accepted / drafted) if accepted >= 0 else None,
        acceptance_length=float(1 + accepted / rounds) if rounds > 0 and accepted >= 0 else None,
        per_position=(reached / rounds).tolist(),
        histogram=histogram.astype(int).tolist(),
    )


def by_request(session: Session) -> dict[str, Times]:
    """One value a request. NaN for one that has had no round, and for a rate with no draft."""
    table = known_rounds(session)
    rounds, drafted, accepted = (
        np.bincount(table["request"], weights, len(session.requests)).astype(float)
        for weights in (None, table["drafted"], table["accepted"])
    )
    if not len(table):
        rounds = _rounds_told(session).copy()
        drafted, accepted = (
            np.where(rounds > 0, np.nan_to_num(response_column(session, name)), np.nan)
            for name in ("drafted", "accepted")
        )
    drafted[rounds == 0] = accepted[rounds == 0] = rounds[rounds == 0] = np.nan
    told = response_column(session, "acceptance_length")
    return {
        "rounds": rounds,
        "drafted": drafted,
        "accepted": accepted,
        "acceptance_rate": accepted / np.where(drafted > 0, drafted, np.nan),
        "acceptance_length": np.where(np.isnan(rounds), told, 1 + accepted / rounds),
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
