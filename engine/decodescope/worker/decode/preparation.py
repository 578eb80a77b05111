"""Gets a run's runtime and drafter ready, or refuses them with the reason."""

import math
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.session.info import DraftInfo
from decodescope.spec.run_spec import RunSpec, Speculation
from decodescope.worker.decode.model_cache import ModelCache
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.speculation.draft_model import ModelDrafter, check_vocabulary
from decodescope.worker.speculation.drafter import Drafter
from decodescope.worker.speculation.mtp import MtpDrafter
from decodescope.worker.speculation.mtp_loading import unusable_heads
from decodescope.worker.speculation.speculator import Drafting

# Rounded up to this, a slightly longer prompt needs no new graphs.
_CAPACITY_STEP = 256


class Prepared(NamedTuple):
    runtime: Runtime
    notes: list[str]
    runtime_ms: float | None
    drafting: Drafting | None = None
    draft_info: DraftInfo | None = None


def prepare(
    spec: RunSpec,
    model: Model,
    longest_prompt: int,
    model_cache: ModelCache,
    draft_cache: ModelCache,
    report: OnProgress,
) -> Prepared:
    capacity = math.ceil((longest_prompt + spec.max_tokens) / _CAPACITY_STEP) * _CAPACITY_STEP
    shape = CacheShape(spec.slots, min(capacity, model.info.context_length or capacity))
    if not (settings := spec.speculation):
        return Prepared(*model_cache.runtime(model, spec, shape, report))

    thinking = _thinking_tokens(settings, model) if settings.relaxed else None
    heads = model_cache.heads(model, spec, report) if settings.draft == "mtp" else None
    length = settings.draft_length(len(heads.layers) if heads else None)
    # A row that is nearly full is still padded to the longest draft.
    shape = shape._replace(capacity=shape.capacity + 2 * (length + 1), widths=(1, length + 1))
    drafter: Drafter | None = None
    notes, revision = [], None
    if settings.draft not in ("mtp", "ngram"):
        draft_spec = spec.model_copy(
            update={"model": settings.draft, "revision": settings.revision}
        )
        small, _ = draft_cache.model(draft_spec, report)
        check_vocabulary(small, model, settings.draft)
        own = shape._replace(widths=(1, 2, length + 1), rewinds_steps=True)
        runtime, setbacks, _ = draft_cache.runtime(small, draft_spec, own, report)
        drafter, revision = ModelDrafter(runtime), small.info.revision
        notes = [f"For the draft model: {note}" for note in setbacks]
    runtime, setbacks, runtime_ms = model_cache.runtime(
        model, spec, shape._replace(hidden=bool(heads)), report
    )
    if heads:
        try:
            drafter = MtpDrafter(heads, model, runtime, shape.slots, shape.capacity)
        except MemoryError:
            raise
        except Exception as error:
            raise unusable_heads(spec, error) from error
    if settings.ignored:
        notes.append(
            f"These settings of TensorRT-LLM have no effect here: {', '.join(settings.ignored)}."
        )
    drafting = Drafting(settings, length, drafter if length else None, thinking)
    info = DraftInfo(length=length, revision=revision)
    return Prepared(runtime, setbacks + notes, runtime_ms, drafting, info)


def _thinking_tokens(settings: Speculation, model: Model) -> tuple[int, int]:
    try:
        start, end = map(model.table.find, (settings.thinking_start, settings.thinking_end))
    except DecodescopeError as error:
        raise DecodescopeError(
            f"Relaxed acceptance needs the tokens around a thinking span. {error} "
            "The settings are thinking_start and thinking_end."
        ) from error
    return start, end
