"""The work that a session gave its grammar engine, so that a change can be timed on just that.

If its full masks took too long, a sample of them is timed, which favours the slow ones and is
weighted to stand for all. Under truncate-first, one token is checked where the run checked several.
"""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps, share
from decodescope.analysis.tokens.places import held_pieces
from decodescope.session.records import GrammarCheck
from decodescope.session.session import Session
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import OwnRun, SampleText

# A search makes dozens of trials. Each spends about this long on full masks, and on the rest.
_TRIAL_MS = 400
_FEWEST_MASKS = 8
_FEWEST_TOKENS, _MOST_TOKENS = 160, 2000


def as_in_session(grammar: Grammar, session: Session) -> dict[str, Any]:
    """The settings of a benchmark that follows the session, unless the grammar names an engine."""
    ran = session.info.spec.grammar
    if ran and ran.format == grammar.format and grammar.engine == "auto" and not grammar.stack:
        grammar = grammar.model_copy(update={"engine": ran.engine, "stack": session.info.stack})
    return {"grammar": grammar, "own_run": own_run(session, grammar)}


def own_run(session: Session, grammar: Grammar) -> OwnRun | None:
    """None where the session does not show when its engine computed a mask."""
    ran, steps = session.info.spec.grammar, decode_steps(session)
    if not ran or not session.info.observed.stage_times or not len(steps):
        return None
    if not (outputs := _first_outputs(session, ran)):
        return None
    weights = np.zeros(len(session.tokens))
    rows = np.concatenate([rows for rows, _ in outputs.values()])
    masked = rows[session.tokens["check"][rows] != GrammarCheck.HIT]
    weights[masked] = _sample_weights(session.tokens["mask_ms"][masked])
    took = sum(share(steps, stage) or 0 for stage in ("grammar_mask", "grammar_advance"))
    return OwnRun(
        engine=ran.chosen_engine,
        strategy=ran.strategy,
        samples=tuple(
            _sample(session, request, rows, overhang, weights[rows])
            for request, (rows, overhang) in outputs.items()
        ),
        share=took if ran.text.split() == grammar.text.split() else None,
        hidden_share=share(steps, "grammar_hidden") or 0,
    )


def _first_outputs(session: Session, grammar: Grammar) -> dict[int, tuple[NDArray[np.intp], bytes]]:
    """By request: the rows at which the grammar held, and its text before the first of them."""
    # A check costs about as much as an advance, and neither can be left out of a trial.
    token_ms = 2 * float(np.fmax(decode_steps(session)["grammar_advance_ms"], 0).sum())
    affordable = _TRIAL_MS * len(session.tokens) / token_ms if token_ms else _MOST_TOKENS
    outputs, room = {}, int(np.clip(affordable, _FEWEST_TOKENS, _MOST_TOKENS))
    for request in session.grammars.get(grammar, ()):
        free, held = held_pieces(session, request, session.pieces(session.output_ids(request)))
        if len(rows := session.tokens_by_request[request][free:][:room]):
            outputs[request] = rows, held[0]
        if not (room := room - len(rows)):
            break
    return outputs


def _sample_weights(mask_ms: Times) -> Times:
    """For how many masks each one stands, or 0. The slower a mask, the likelier it is taken."""
    if mask_ms.sum() <= _TRIAL_MS:
        return np.ones(len(mask_ms))
    # The mean gives every mask a chance, since a change may slow down the quick ones.
    sizes = mask_ms + mask_ms.mean()
    scale = max(_TRIAL_MS / (sizes * mask_ms).sum(), _FEWEST_MASKS / sizes.sum())
    chances = np.minimum(1, scale * sizes)
    is_taken = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0) > 0
    return np.where(is_taken, 1 / chances, 0)


def _sample(
    session: Session, request: int, rows: NDArray[np.intp], overhang: bytes, weights: Times
) -> SampleText:
    ids = session.tokens["id"][rows]
    ids = ids[~np.isin(ids, session.info.model.eos_ids)]
    pieces = session.pieces(ids)
    starts = accumulate(map(len, pieces), initial=len(overhang))
    return SampleText(
        name=f"output {request} of the session",
        text=overhang + b"".join(pieces),
        token_ids=tuple(ids.tolist()),
        mask_weights={at: weight for at, weight in zip(starts, weights, strict=False) if weight},
    )
