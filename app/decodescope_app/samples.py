"""The texts that a comparison of engines is fed."""

from pathlib import Path

from decodescope.analysis.requests import request_reports
from decodescope.comparison import MAX_TOKENS, Sample
from decodescope.errors import DecodescopeError
from decodescope.session.memory import Session

_MOST_BYTES = 20 * MAX_TOKENS
_MOST_REQUESTS = 8


def file_sample(path: Path) -> Sample:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) > _MOST_BYTES:
        raise DecodescopeError(f"{path} is over the limit of {_MOST_BYTES:,} bytes.")
    return Sample(name=path.name, text=text)


def session_samples(session: Session) -> list[Sample]:
    """The first few outputs, in the tokens that they were generated as."""
    samples = []
    for index, request in enumerate(
        request_reports(session, range(len(session.requests))[:_MOST_REQUESTS])
    ):
        ids = tuple(token for token in request.token_ids if token not in session.info.model.eos_ids)
        text = b"".join(map(session.piece, ids))
        samples.append(Sample(name=f"output {index} of the session", text=text, token_ids=ids))
    return samples
