"""Patches a grammar round by round, since a bound on one field often moves a loop to the next."""

from collections.abc import Callable
from threading import Event

import numpy as np

from decodescope.analysis.findings import Finding, findings
from decodescope.analysis.requests.latency import finish_reasons, output_lengths
from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.formatting import counted
from decodescope.grammar.patches.schema_text import merged
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.trust import Trust
from decodescope.studies.experiment import plans
from decodescope.studies.experiment.result import STILL_FOUND, ExperimentResult
from decodescope.studies.experiment.trials import run_experiment, run_trial

_NAME = "the fixed grammar"
_MOST_ROUNDS = 16
# An output may need more room before its loop shows, or to end at all.
_MOST_TIMES_THE_LIMIT = 4
# These leave an output valid. In a later round they would undo an earlier round's bounds.
_OF_THE_USERS_SCHEMA = ("cut_string", "key_order")


def fix_grammar(
    backend: Backend,
    session: Session,
    trust: Trust = plans.NO_TRUST,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> ExperimentResult | None:
    """The session against its best round, both run again. None if it was stopped."""
    limits, latest = _limits(session), session
    if not session.info.spec.grammar or not _next_changes(session, max(limits), True):
        if session.info.spec.grammar and not _count_invalid(session):
            raise DecodescopeError("The outputs are valid already, and no finding has a patch.")
        raise DecodescopeError("No finding of this session has a patch. Follow their own advice.")
    changes: Changes = {}
    rounds: list[tuple[int, Changes]] = []
    trials: list[Session] = []
    while len(rounds) < _MOST_ROUNDS and (more := _next_changes(latest, max(limits), not rounds)):
        changes = changes | more
        on_update(Progress(text=f"Round {len(rounds) + 1}: trying the patches"))
        spec = plans.vary(session, {_NAME: changes}, trust=trust, answers=True).specs[_NAME]
        if not (trial := run_trial(backend, spec, 0, stop)):
            return None
        trials.append(latest := trial)
        if (output_lengths(trial) <= limits).all():
            changes.pop("max_tokens", None)
        rounds.append((_count_invalid(trial), changes))
        if not _count_invalid(trial):
            break
    best = _best_of(rounds)
    invalid, changes = rounds[best]
    plan = plans.vary(session, {_NAME: changes}, trust=trust, answers=True)
    note = f"The fix took {counted(best + 1, 'round')} of patches, with the session's own seeds."
    if invalid:
        note += f" It leaves {counted(invalid, 'output')} not valid, and no further patch helped."
        note += "".join(f" {one.message}" for one in findings(latest)[:1])
    left = [
        f"{STILL_FOUND} with {_NAME}: {one.evidence}"
        for one in findings(trials[best])
        if one.kind in _OF_THE_USERS_SCHEMA
    ]
    plan = plan._replace(is_from_a_finding=True, notes=[*plan.notes, note, *left])
    return run_experiment(backend, plan, stop=stop, on_update=on_update)


def _limits(run: Session) -> list[int]:
    return [run.spec_of(one).max_tokens for one in range(len(run.requests))]


def _best_of(rounds: list[tuple[int, Changes]]) -> int:
    """The round with the fewest invalid outputs, then the most patches, then the lowest limit."""
    fewest = min(invalid for invalid, _ in rounds)
    texts = {
        number: changes.get("grammar.text")
        for number, (invalid, changes) in enumerate(rounds)
        if invalid == fewest
    }
    return min(number for number, text in texts.items() if text == texts[max(texts)])


def _next_changes(run: Session, limit: int, is_first: bool) -> Changes:
    grammar, changes = run.info.spec.grammar, Changes()
    assert grammar
    found = [one for one in findings(run) if is_first or one.kind not in _OF_THE_USERS_SCHEMA]
    if patches := [_patch_of(finding) for finding in found if finding.fixes_the_grammar]:
        for patch in reversed(patches):
            changes |= patch
        if grammar.format == "json":
            texts = [patch["grammar.text"] for patch in patches]
            changes["grammar.text"] = merged(grammar.text, texts)
        return changes
    has_room = (doubled := 2 * max(_limits(run))) <= _MOST_TIMES_THE_LIMIT * limit
    is_cut_off = any(finding.kind == "cut_off" for finding in found)
    return {"max_tokens": doubled} if is_cut_off and has_room else {}


def _patch_of(finding: Finding) -> Changes:
    return next(patch for patch in (finding.variants or {}).values() if "grammar.text" in patch)


def _count_invalid(run: Session) -> int:
    results = run.tables["results"]
    # An output that ended under a grammar too slow to check is no worse for that.
    is_whole = np.isin(finish_reasons(run)[results["request"]], ("eos", "stop"))
    return int(np.count_nonzero((results["valid"] == 0) | ((results["valid"] < 0) & ~is_whole)))
