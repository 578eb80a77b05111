"""Gets a run's runtime and drafter ready, or refuses them with the reason."""

import math
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.session.info import DraftInfo
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.groups.speculation import Speculation
from decodescope.spec.own_settings import values_of
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.worker.decode.model_cache import ModelCache
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, LanguageModel, Runtime
from decodescope.worker.speculation.draft_model import ModelDrafter, check_vocabulary
from decodescope.worker.speculation.drafter import Drafter
from decodescope.worker.speculation.speculator import Drafting

# Rounded up to this, a slightly longer prompt needs no new graphs.
_CAPACITY_STEP = 256
# Of the free memory, for a cache whose size the user did not choose.
_SHARE_FOR_A_RATE = 0.3


class Prepared(NamedTuple):
    runtime: Runtime
    notes: list[str]
    runtime_ms: float | None
    drafting: Drafting | None = None
    draft_info: DraftInfo | None = None


def prepare(
    spec: RunSpec,
    model: LanguageModel,
    longest_prompt: int,
    model_cache: ModelCache,
    draft_cache: ModelCache,
    report: OnProgress,
) -> Prepared:
    shape = CacheShape(spec.slots, _capacity(spec, model, longest_prompt))
    if not (settings := spec.speculation):
        return Prepared(*model_cache.runtime(model, spec, shape, report))

    thinking = _thinking_tokens(settings, model) if settings.relaxed else None
    heads = model_cache.heads(model, spec, report) if settings.draft == "mtp" else None
    length = settings.draft_length(heads.head_count if heads else None)
    # A row that is nearly full is still padded to the longest draft.
    shape = shape._replace(capacity=shape.capacity + 2 * (length + 1), widths=(1, length + 1))
    drafter: Drafter | None = None
    notes, revision = [], None
    if settings.has_draft_model:
        draft_spec = with_values(spec, {"model": settings.draft, "revision": settings.revision})
        # Both must run on one library.
        if spec.runtime == "auto":
            is_llama_cpp = model.vocabulary.llama_cpp_model is not None
            draft_spec = with_values(
                draft_spec, {"runtime": LLAMA_CPP if is_llama_cpp else "transformers"}
            )
        if settings.trust_remote_code is not None:
            draft_spec = with_values(draft_spec, {"trust_remote_code": settings.trust_remote_code})
        small, _ = draft_cache.model(draft_spec, report)
        check_vocabulary(small, model, settings.draft)
        draft_shape = shape._replace(widths=(1, 2, length + 1), rewinds_steps=True)
        runtime, setbacks, _ = draft_cache.runtime(small, draft_spec, draft_shape, report)
        drafter, revision = ModelDrafter(runtime), small.info.revision
        notes = [
            f"For the draft model: {note}"
            for note in (*setbacks, *small.notes)
            if note not in model.notes
        ]
    runtime, setbacks, runtime_ms = model_cache.runtime(
        model, spec, shape._replace(hidden=bool(heads)), report
    )
    if heads:
        drafter = heads.make_drafter(runtime, spec, shape)
        notes += heads.notes
    drafting = Drafting(settings, length, drafter if length else None, thinking)
    info = DraftInfo(length=length, revision=revision)
    return Prepared(runtime, setbacks + notes, runtime_ms, drafting, info)


def with_batch_size(
    spec: RunSpec, model: LanguageModel, longest_prompt: int, model_cache: ModelCache
) -> tuple[RunSpec, list[str]]:
    """The spec with the batch size that will run, and a note if memory lowered it."""
    if spec.batch_size:
        return spec, []
    batch_size, notes = spec.automatic_batch_size, []
    if spec.is_open_loop:
        capacity = _capacity(spec, model, longest_prompt)
        fitting = _SHARE_FOR_A_RATE * model.rows_that_fit(
            spec, capacity, model_cache.reserved_bytes
        )
        if fitting < spec.slots:
            # A power of two, so that a little more or less free memory changes nothing.
            batch_size = 2 ** int(math.log2(max(1, fitting)))
            notes.append(
                f"Memory limited the batch to {batch_size}, so requests may have queued for a slot."
            )
    return with_values(spec, {"batch_size": batch_size}), notes


def _capacity(spec: RunSpec, model: LanguageModel, longest_prompt: int) -> int:
    longest = longest_prompt + max(values_of(spec, "max_tokens"))
    capacity = math.ceil(longest / _CAPACITY_STEP) * _CAPACITY_STEP
    return min(capacity, model.info.context_length or capacity)


def _thinking_tokens(settings: Speculation, model: LanguageModel) -> tuple[int, int]:
    try:
        start, end = map(model.table.find, (settings.thinking_start, settings.thinking_end))
    except DecodescopeError as error:
        raise DecodescopeError(
            f"Relaxed acceptance needs the tokens around a thinking span. {error} "
            "The settings are thinking_start and thinking_end."
        ) from error
    return start, end
