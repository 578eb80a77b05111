"""What is wrong with a run, in sentences. A healthy run has no findings."""

from decodescope.analysis.findings.cache import cache_findings
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.load import load_findings
from decodescope.analysis.findings.outputs import output_findings
from decodescope.analysis.findings.prefill import prefill_findings
from decodescope.analysis.findings.speed import speed_findings
from decodescope.analysis.findings.thinking import thinking_findings
from decodescope.session.info import UNRUNNABLE, RunInfo
from decodescope.session.session import Session, cached
from decodescope.stacks.cures import in_the_words_of

__all__ = ["Finding", "findings"]
# These make an output differ, but not wrong.
_MILD = ("key_order", "overridden", "cut_off", "no_tpot", "suppressed_eos", "short_reference")


@cached
def findings(session: Session) -> list[Finding]:
    """Failed requests come first, then wrong outputs, what costs time by how much, and the rest."""
    ranked = sorted(
        [
            *thinking_findings(session),
            *output_findings(session),
            *cache_findings(session),
            *load_findings(session),
            *speed_findings(session),
            *prefill_findings(session),
        ],
        key=_rank,
    )
    return [_for_its_stack(finding, session.info) for finding in ranked]


def _for_its_stack(finding: Finding, info: RunInfo) -> Finding:
    drafter = info.spec.speculation.draft if info.spec.speculation else ""
    if info.stack and (cures := in_the_words_of(info.stack, finding.variants or {}, drafter)):
        return finding._replace(advice=f"{finding.advice} {cures}")
    return finding


def _rank(finding: Finding) -> tuple[int, float]:
    if finding.kind in ("error", *UNRUNNABLE):
        return -1, 0
    if finding.kind in _MILD:
        return 3, 0
    if not finding.cost:
        return 0, 0
    # Noise puts every other timing in doubt.
    return 1 if finding.kind == "noise" else 2, -finding.cost
