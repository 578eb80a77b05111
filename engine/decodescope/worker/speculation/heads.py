"""A model's multi-token prediction heads, whichever library runs it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.runtime import CacheShape, LanguageModel, Runtime
from decodescope.worker.speculation.drafter import Drafter


class Heads(NamedTuple):
    head_count: int
    # From the target's runtime.
    make_drafter: Callable[[Runtime, RunSpec, CacheShape], Drafter]
    notes: tuple[str, ...] = ()


def find_heads(spec: RunSpec, model: LanguageModel) -> Heads:
    if model.vocabulary.llama_cpp_model is None:
        from decodescope.worker.speculation import mtp_loading

        heads = mtp_loading.load_heads(spec, model)
        return Heads(len(heads.layers), partial(mtp_loading.make_drafter, heads, model))

    from decodescope.worker.models.llama_cpp.model import LlamaCppModel
    from decodescope.worker.speculation.llama_cpp_mtp import LlamaCppMtpDrafter

    assert isinstance(model, LlamaCppModel)
    if not model.head_count:
        raise DecodescopeError(
            f"{spec.model} has no multi-token prediction heads. Choose the drafter ngram, or "
            "a draft model."
        )
    only_first = f"Of the {model.head_count} prediction heads, only the first drafted."
    return Heads(1, LlamaCppMtpDrafter, (only_first,) if model.head_count > 1 else ())
