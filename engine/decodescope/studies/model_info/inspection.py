"""Has the engine process read a model's files."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Event

from decodescope.backends.backend import Backend
from decodescope.backends.checks import empty_schema_checks
from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.session.info import Progress
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope.studies.model_info.result import Inspection, ModelInfo, Problem, as_checks

# A large set is sent in batches of this much text, since each is copied several times on its way.
_BATCH_CHARACTERS = 20_000_000


def inspect_model(
    engine: Engine,
    spec: RunSpec,
    with_prompts: bool,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> ModelInfo | None:
    """No weights are loaded. None if it was stopped."""
    if not with_prompts:
        inspection = _ask(engine, spec, False, stop, on_update)
        return inspection.info if inspection else None
    infos: list[ModelInfo] = []
    problems: dict[str, Problem] = {}
    notes = spec.notes_on_columns
    for start, end in _batches(spec.distinct_prompts):
        # Each batch begins with the set's first prompt, which tells whether all are infills.
        batch = spec.model_copy(update={"prompts": spec.prompts[:1] + spec.prompts[start:end]})
        if infos:
            on_update(Progress(text="Checking the prompts", fraction=start / len(spec.prompts)))
        inspection = _ask(engine, batch, True, stop, _ignore if infos else on_update)
        if not inspection:
            return None
        for kind, problem in inspection.problems.items():
            indices = [index + start - 1 for index in problem.indices if index or not infos]
            problems.setdefault(kind, Problem(text=problem.text, indices=[])).indices += indices
        infos.append(inspection.info)
        of_columns = batch.notes_on_columns
        notes += [note for note in inspection.info.notes if note not in (*notes, *of_columns)]
    checks = (*as_checks(spec, problems), *empty_schema_checks(spec))
    return infos[0].model_copy(update={"checks": checks, "notes": tuple(notes)})


def _ask(
    engine: Engine,
    spec: RunSpec,
    with_prompts: bool,
    stop: Event | None,
    on_update: Callable[[Progress], None],
) -> Inspection | None:
    prompts = spec.prompts if with_prompts else ()
    settings = spec.model_dump(mode="json", exclude={"prompts"})
    settings["prompts"] = [one.model_dump(mode="json", exclude_defaults=True) for one in prompts]
    body = [settings, with_prompts]
    result = engine.ask("model_info", body, stop=stop, on_update=on_update)
    return Inspection.model_validate(result) if result and not (stop and stop.is_set()) else None


def _ignore(update: Progress) -> None:
    """A later batch's own progress would send the bar back."""


def _batches(prompts: tuple[Prompt, ...]) -> Iterator[tuple[int, int]]:
    """The start and end of each, in the prompts after the first. There is at least one."""
    start, length = 1, 0
    for index, prompt in enumerate(prompts):
        if length > _BATCH_CHARACTERS and index > start and not prompt.follows:
            yield start, index
            start, length = index, 0
        texts = (prompt.text, prompt.prefix, prompt.suffix, prompt.reference)
        length += sum(len(text or "") for text in texts) + len(prompt.ids)
        length += sum(len(turn.content) for turn in prompt.messages)
    yield start, len(prompts)


def ask_for_recommended(
    backend: Backend,
    spec: RunSpec,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> Changes | None:
    """A server's defaults, or what the model's files recommend. None if it was stopped."""
    if isinstance(backend, Server):
        with suppress(StoppedError):
            defaults = backend.connect(spec, stop or Event()).model_info.recommended
            return _all_filters(defaults, "The server does not tell its default")
        return None
    assert isinstance(backend, Engine)
    info = inspect_model(backend, spec, with_prompts=False, stop=stop, on_update=on_update)
    return _all_filters(info.recommended, "The model's files recommend no") if info else None


def _all_filters(settings: Changes, lack: str) -> Changes:
    """So that none stays on that is not asked for."""
    if not settings:
        raise DecodescopeError(f"{lack} sampler settings. Choose your own.")
    return {key: settings.get(key, SETTINGS[key].default) for key in SAMPLER_KEYS}
