"""What a reader must know about a session, beside its findings."""

from decodescope.presentation.server import chunk_notes
from decodescope.sampling.samplers import is_sampler_file
from decodescope.session.session import Session


def notes(session: Session) -> list[str]:
    """What else a reader must know, in order to read the figures rightly."""
    remarks = [session.outcome.message, *session.info.notes, *chunk_notes(session)]
    if session.outcome.status == "interrupted" and not remarks[0]:
        remarks[0] = "The program that recorded this run ended first. This is what it had saved."
    if is_sampler_file(session.info.spec.sampling.sampler):
        remarks.append("The sampler was a Python file. To run it again, name it yourself.")
    return [note for note in remarks if note]
