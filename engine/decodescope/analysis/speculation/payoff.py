"""Whether speculation paid, and which draft length would pay best."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.speculation.acceptance import acceptance, known_rounds
from decodescope.analysis.timing.stages import decode_steps, own_time
from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.session.records import Table
from decodescope.session.session import Session, cached


class Payoff(NamedTuple):
    # A request's time for each token, without the probe and stalls.
    plain_ms: float
    speculative_ms: float
    speedup: float
    # A round's time, in plain steps.
    round_cost: float
    break_even_rate: float | None
    # The speed-up at the draft lengths 0, 1, 2, …, by a model fitted to this run.
    predicted: list[float]
    best_draft_length: int | None


@cached
def payoff(session: Session) -> Payoff | None:
    """None until the same tokens have been timed without a drafter.

    A server's rounds that had no draft are no such baseline, since they still ran the drafter.
    """
    rounds, steps, drafts = known_rounds(session), decode_steps(session), acceptance(session)
    if not len(rounds) or not drafts or not len(plain := session.tables["plain_steps"]):
        return None
    plain_ms = float(np.average(plain["time_ms"], weights=plain["batch"]))
    spent = float(own_time(steps) @ steps["batch"])
    given = _tokens_given(session)
    if not (tokens := int(given.sum())):
        return None
    cost, drafted = spent / len(rounds) / plain_ms, float(rounds["drafted"].mean())
    predicted = _predict(rounds, given, drafts.draft_length or 0, cost) if drafted else []
    undrafted = float(np.mean(given - rounds["accepted"]))
    return Payoff(
        plain_ms=plain_ms,
        speculative_ms=spent / tokens,
        speedup=plain_ms * tokens / spent,
        round_cost=cost,
        break_even_rate=max(0, cost - undrafted) / drafted if drafted else None,
        predicted=predicted,
        best_draft_length=int(np.argmax(predicted)) if predicted else None,
    )


def _tokens_given(session: Session) -> Table:
    """By each round: one more than it accepted, unless an accepted draft ended the output."""
    tokens, rounds = (
        rows["step"].astype(int) * len(session.requests) + rows["request"]
        for rows in (session.tokens, session.tables["rounds"])
    )
    tokens.sort()
    given: Table = tokens.searchsorted(rounds, "right") - tokens.searchsorted(rounds)
    return given


def _predict(rounds: Table, given: Table, length: int, cost: float) -> list[float]:
    """Each draft adds the same time, and those past `length` are accepted as often as all were.

    It goes only to twice the length that ran, since that is as far as the run is any guide.
    """
    made, gained = (
        np.array([np.mean(counts > position) for position in range(length)])
        for counts in (rounds["drafted"], given - 1)
    )
    judged = np.minimum(rounds["accepted"] + 1, rounds["drafted"]).sum()
    further = np.arange(1, min(length, MAX_DRAFT_LENGTH - length) + 1)
    each_costs = max(0, cost - 1) / made.sum()
    made = np.append(made, np.full(len(further), made[-1]))
    gained = np.append(gained, gained[-1] * (rounds["accepted"].sum() / judged) ** further)
    return [1.0, *((1 + gained.cumsum()) / (1 + each_costs * made.cumsum())).tolist()]


def lengths_to_check(session: Session) -> list[int]:
    """The predicted best, its neighbours, and the length that ran."""
    assert session.info.draft
    paid, own = payoff(session), session.info.draft.length
    best = own if not paid or paid.best_draft_length is None else paid.best_draft_length
    return sorted({own, best - 1, best, best + 1} & set(range(1, MAX_DRAFT_LENGTH + 1)))
