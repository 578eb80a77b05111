"""Gathers the texts to feed, and has the engine process time the grammar engines on them."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope.studies.grammar_bench.contract import (
    MAX_FED_TOKENS,
    GrammarBenchResult,
    GrammarBenchSpec,
    SampleText,
)


def run_grammar_bench(
    engine: Engine,
    spec: GrammarBenchSpec,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> GrammarBenchResult | None:
    """None if it was stopped."""
    result = engine.ask("grammar_bench", spec.model_dump_json(), stop=stop, on_update=on_update)
    return GrammarBenchResult.model_validate(result) if result else None


_MAX_BYTES = 20 * MAX_FED_TOKENS
_MAX_REQUESTS = 8


def file_sample(path: Path) -> SampleText:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) > _MAX_BYTES:
        raise DecodescopeError(f"{path} is over the limit of {_MAX_BYTES:,} bytes.")
    return SampleText(name=path.name, text=text, is_file=True)


def session_samples(session: Session, may_be_none: bool = False) -> list[SampleText]:
    """The first few outputs from where the grammar held, in their own tokens if possible."""
    samples: list[SampleText] = []
    for request in range(len(session.requests)):
        output = session.output_ids(request).tolist()
        ids = tuple(token for token in output if token not in session.info.model.eos_ids)
        text = b"".join(map(session.piece, ids))
        if grammar := session.spec_of(request).grammar:
            if (start := grammar.start_in(text)) is None:
                continue
            text = text[start:]
        samples.append(
            SampleText(name=f"output {request} of the session", text=text, token_ids=ids)
        )
        if len(samples) == _MAX_REQUESTS:
            break
    if not samples and not may_be_none:
        raise DecodescopeError(
            "No output of the session reached its grammar, so there is nothing to feed. "
            "Use a text file or a random text instead."
        )
    return samples
