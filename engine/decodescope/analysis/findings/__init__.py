"""What is wrong with a run, in sentences. A healthy run has no findings."""

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.outputs import output_findings
from decodescope.analysis.findings.speed import speed_findings
from decodescope.samplers import is_file
from decodescope.session.memory import Session, once

__all__ = ["Finding", "findings", "notes"]
# These make an output differ, but not wrong.
_MILD = ("overridden", "cut_off", "no_tpot", "suppressed_eos", "short_reference")


@once
def findings(session: Session) -> list[Finding]:
    """Wrong outputs come first, then what costs time by how much, and then the rest."""
    found = [*output_findings(session), *speed_findings(session)]
    return sorted(
        found, key=lambda it: (it.kind in _MILD, bool(it.cost), it.kind != "noise", -it.cost)
    )


def notes(session: Session) -> list[str]:
    """What else a reader must know, in order to read the figures rightly."""
    found = [session.outcome.message, *session.info.notes]
    if session.outcome.status == "interrupted" and not found[0]:
        found[0] = "The program that recorded this run ended first. This is what it had saved."
    if is_file(session.info.spec.sampling.sampler):
        found.append("The sampler was a Python file. To run it again, name it yourself.")
    return [note for note in found if note]
