"""What made a token differ from the one that the model found likeliest."""

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.tokens.candidates import candidates
from decodescope.analysis.tokens.funnel import funnel
from decodescope.session.records import Origin
from decodescope.session.session import Session

GRAMMAR, DRAW, SAMPLER, RELAXED = "grammar", "draw", "sampler", "relaxed acceptance"


def changed_by(session: Session, tokens: NDArray[np.intp]) -> list[str]:
    """For each token: the grammar, a stage of the sampler, the random draw, or "" for none.

    It is just the sampler where its stages were not seen.
    """
    if not len(session.probes):
        return [""] * len(tokens)
    probes, known = session.probes[tokens], session.lasting.setdefault(changed_by, {})
    causes = np.where(probes["wanted_id"] >= 0, GRAMMAR, "").tolist()
    # Until its mask is known, the grammar may yet turn out to be the cause.
    is_settled = (probes["allowed_count"] >= 0) | bool(session.info.server)
    # A server gives no rank to a token outside its likeliest few.
    is_another = (probes["rank"] != 1) & ~np.isnan(probes["logprob"])
    for at in np.flatnonzero(is_another & (probes["wanted_id"] < 0) & is_settled):
        if (token := int(tokens[at])) not in known:
            known[token] = SAMPLER if session.info.server else _stage(session, token)
        causes[at] = known[token]
    return list(causes)


def _stage(session: Session, token: int) -> str:
    if session.tokens["origin"][token] == Origin.RELAXED:
        return RELAXED
    listed = candidates(session, token)
    top, chosen = listed[0], next(one for one in listed if one.chosen)
    if top.final_probability >= chosen.final_probability:
        return DRAW
    if not (narrowing := funnel(session, token, session.spec_at(token).sampling.params)):
        return SAMPLER
    fates = {fate.token_id: fate for fate in narrowing.fates}
    if top.token_id not in fates or chosen.token_id not in fates:
        return SAMPLER
    lost, won = fates[top.token_id].changes, fates[chosen.token_id].changes
    gains = {stage: won.get(stage, 0) - lost.get(stage, 0) for stage in lost | won}
    # A filter removes the likeliest token only after such a change has put it behind.
    if max(gains.values(), default=0) > 0:
        return max(gains, key=gains.__getitem__)
    return fates[top.token_id].removed_by or SAMPLER
