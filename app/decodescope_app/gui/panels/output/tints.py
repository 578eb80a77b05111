"""What the output's tokens can be tinted by."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.timing.stages import is_lone_prefill, stage_times
from decodescope.analysis.tokens.changes import DRAW, GRAMMAR, SAMPLER, changed_by
from decodescope.analysis.tokens.distortion import distortion
from decodescope.sampling.stages import STAGES
from decodescope.session.records import Origin
from decodescope.session.session import Session
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, GRAMMAR_COLOUR, STAGE_COLOURS

TINTS = {
    "surprise": "Tint: unlikely tokens",
    "changed": "Tint: what changed a token",
    "masked": "Tint: masked probability",
    "grammar": "Tint: grammar time",
    "sampling": "Tint: sampling time",
    "total": "Tint: step time",
    "drafts": "Tint: draft tokens",
}
_PLAIN = STAGE_COLOURS["unaccounted"]
_COLOURS = {
    "surprise": STAGE_COLOURS["probe"],
    "masked": GRAMMAR_COLOUR,
    "grammar": GRAMMAR_COLOUR,
    "sampling": STAGE_COLOURS["sampling"],
    "total": STAGE_COLOURS["forward"],
}
_ORIGIN_COLOURS = {
    Origin.PLAIN: _PLAIN,
    Origin.ACCEPTED: ACCEPTED_COLOUR,
    Origin.RELAXED: STAGE_COLOURS["probe"],
    Origin.CORRECTED: STAGE_COLOURS["mask_apply"],
    Origin.CORRECTED_BY_GRAMMAR: GRAMMAR_COLOUR,
}
_CHANGE_COLOURS = {
    "": _PLAIN,
    GRAMMAR: GRAMMAR_COLOUR,
    DRAW: STAGE_COLOURS["forward"],
    "penalties": STAGE_COLOURS["probe"],
    "dry": STAGE_COLOURS["mask_apply"],
    "logit_bias": STAGE_COLOURS["grammar_advance"],
}
_CHANGE_NAMES = {GRAMMAR: "the grammar", DRAW: "the random draw", SAMPLER: "the sampler"}


class Tints(NamedTuple):
    """One value a token."""

    # From 0 to 1.
    strengths: NDArray[np.float64]
    colours: list[str]
    # Empty unless the tint is by what changed them.
    changes: list[str]

    @property
    def legend(self) -> list[tuple[str, str]]:
        causes = dict.fromkeys(filter(None, self.changes))
        return [(_colour_of(cause), name_of_change(cause)) for cause in causes]


def tints_for(session: Session) -> list[str]:
    """Those that it has the data for, the most telling first."""
    info, has_probes = session.info, session.info.spec.detail == "full"
    applies = {
        "drafts": info.draft or (info.server and info.server.speculates),
        "surprise": has_probes,
        "changed": has_probes,
        "total": True,
        "masked": has_probes and info.spec.grammar,
        "grammar": info.observed.stage_times and info.spec.grammar,
        "sampling": info.observed.stage_times,
    }
    return [kind for kind, is_offered in applies.items() if is_offered]


def tints(session: Session, tokens: NDArray[np.intp], kind: str) -> Tints:
    if kind == "drafts":
        origins = session.tokens["origin"][tokens]
        colours = [_ORIGIN_COLOURS[origin] for origin in origins.tolist()]
        return Tints(np.where(origins == Origin.PLAIN, 0.1, 0.7), colours, [])
    if kind == "changed":
        changes = changed_by(session, tokens)
        strengths = np.array([0.9 * bool(cause) for cause in changes])
        return Tints(strengths, list(map(_colour_of, changes)), changes)
    return Tints(_strengths(session, tokens, kind), [_COLOURS[kind]] * len(tokens), [])


def name_of_change(cause: str) -> str:
    return STAGES[cause].label if cause in STAGES else _CHANGE_NAMES.get(cause, cause)


def _colour_of(change: str) -> str:
    return _CHANGE_COLOURS.get(change, STAGE_COLOURS["sampling"])


def _strengths(session: Session, tokens: NDArray[np.intp], kind: str) -> NDArray[np.float64]:
    if kind in ("grammar", "sampling", "total"):
        steps = session.steps[session.tokens["step"][tokens]]
        times = np.nan_to_num(stage_times(steps, kind))
        if kind == "total":
            # The first token's wait is for the prompt.
            times[is_lone_prefill(steps)] = 0
        return np.asarray(times / (times.max(initial=0) or 1))
    if not len(session.probes):
        return np.zeros(len(tokens))
    if kind == "masked" and not session.info.observed.whole_distributions:
        return np.asarray(np.nan_to_num(1 - 2 ** -distortion(session).least_bits[tokens]))
    logprobs = session.probes["logprob" if kind == "surprise" else "allowed_logprob"]
    return np.asarray(np.nan_to_num(1 - np.exp(logprobs[tokens])))
