"""What is wrong with a run, in sentences. A healthy run has no findings."""

import re

import numpy as np

from decodescope.analysis.findings.cache import cache_findings
from decodescope.analysis.findings.demands import demand_findings
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.load import load_findings
from decodescope.analysis.findings.lost_cache import lost_cache_findings
from decodescope.analysis.findings.outputs import output_findings
from decodescope.analysis.findings.prefill import prefill_findings
from decodescope.analysis.findings.speed import speed_findings
from decodescope.analysis.findings.thinking import thinking_findings
from decodescope.analysis.findings.waiting import waiting_findings
from decodescope.analysis.timing.stages import decode_steps, own_time
from decodescope.session.info import UNRUNNABLE
from decodescope.session.session import Session, cached
from decodescope.stacks.cures import has_setting, in_the_words_of
from decodescope.stacks.facts import StackName

__all__ = ["Finding", "findings", "is_ready_for_findings", "server_faults"]
# These make an output differ, but not wrong.
_MILD = ("key_order", "overridden", "cut_off", "no_tpot", "suppressed_eos", "short_reference")


@cached
def findings(session: Session) -> list[Finding]:
    """Failed requests come first, then wrong outputs, what costs time by how much, and the rest."""
    found = [
        *demand_findings(session),
        *thinking_findings(session),
        *output_findings(session),
        *cache_findings(session),
        *load_findings(session),
        *lost_cache_findings(session),
        *waiting_findings(session),
        *speed_findings(session),
        *prefill_findings(session),
    ]
    ranked = sorted((_with_its_time(finding, session) for finding in found), key=_rank)
    return [_for_its_stack(finding, session) for finding in ranked]


def _with_its_time(finding: Finding, session: Session) -> Finding:
    if not finding.cost or finding.cost_ms is not None:
        return finding
    steps = decode_steps(session)
    whole_ms = steps["total_ms"] if finding.kind == "noise" else own_time(steps)
    # Every request in a step waits for all of it.
    whole_ms = whole_ms * steps["batch"]
    if not np.nansum(whole_ms):
        return finding
    return finding._replace(cost_ms=finding.cost * float(np.nansum(whole_ms)))


def server_faults(session: Session) -> list[Finding]:
    """Those that a load sweep or a comparison must tell of, since they bend its figures."""
    found = [*demand_findings(session), *lost_cache_findings(session), *waiting_findings(session)]
    # Queueing is what a load is there to measure.
    return sorted((one for one in found if one.kind not in ("queued", "unexplained")), key=_rank)


def is_ready_for_findings(session: Session) -> bool:
    """From its last token on. The passes that follow may add to them."""
    has_all_outputs = len(session.tables["results"]) == len(session.requests)
    return has_all_outputs or session.outcome.status != "running"


def _for_its_stack(finding: Finding, session: Session) -> Finding:
    info = session.info
    if not info.stack or not finding.variants:
        return finding
    finding = _without_what_it_lacks(finding, info.stack)
    drafter = info.spec.speculation.draft if info.spec.speculation else ""
    protocol = session.protocol(next(iter(finding.requests), 0))
    cures = in_the_words_of(info.stack, finding.variants or {}, drafter, protocol)
    return finding._replace(advice=f"{finding.advice} {cures}".strip())


def _without_what_it_lacks(finding: Finding, stack: StackName) -> Finding:
    """Such a change leaves the variants, and the sentences that name it leave the advice."""
    variants, lacking = {}, []
    for name, changes in (finding.variants or {}).items():
        kept = {key: value for key, value in changes.items() if has_setting(stack, {key: value})}
        if kept:
            variants[name] = kept
        else:
            lacking.append(name)
        lacking += [
            value for key, value in changes.items() if key not in kept and isinstance(value, str)
        ]
    if not lacking:
        return finding
    sentences = re.split(r"(?<=\.) ", finding.advice)
    advice = " ".join(one for one in sentences if not any(words in one for words in lacking))
    advice = re.sub(r"^Or (\w)", lambda first: first[1].upper(), advice)
    return finding._replace(advice=advice, variants=variants or None)


def _rank(finding: Finding) -> tuple[int, float]:
    if finding.kind in ("error", *UNRUNNABLE):
        return -1, 0
    if finding.kind == "unexplained":
        return 4, 0
    if finding.kind in _MILD:
        return 3, 0
    if not finding.cost and finding.cost_ms is None:
        return 0, 0
    # Noise puts every other timing in doubt.
    return 1 if finding.kind == "noise" else 2, -(finding.cost_ms or 0)
