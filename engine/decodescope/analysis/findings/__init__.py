"""What is wrong with a run, in sentences. A healthy run has no findings."""

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.outputs import output_findings
from decodescope.analysis.findings.speed import speed_findings
from decodescope.session.session import Session, cached

__all__ = ["Finding", "findings"]
# These make an output differ, but not wrong.
_MILD = ("overridden", "cut_off", "no_tpot", "suppressed_eos", "short_reference")


@cached
def findings(session: Session) -> list[Finding]:
    """Wrong outputs come first, then what costs time by how much, and then the rest."""
    found = [*output_findings(session), *speed_findings(session)]
    return sorted(
        found, key=lambda it: (it.kind in _MILD, bool(it.cost), it.kind != "noise", -it.cost)
    )
