"""What stays between runs: the models, their runtimes, the prediction heads and grammar engines."""

import gc
from functools import partial
from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.files import expand_home
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import release_memory
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.models.libraries import files_for_llama_cpp, load_model
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.models.runtime import CacheShape, LanguageModel, Runtime
from decodescope.worker.speculation.drafter import Heads
from decodescope.worker.timing.stopwatch import timed

_LOADED_BY = {"model", "revision", "dtype", "trust_remote_code", "random_weights", "gpu_layers"}
_FEW_PARAMETERS = 10_000_000


class ModelCache:
    """Each method also gives the time that it took, or None if an earlier run had done the work."""

    def __init__(self) -> None:
        self._model: tuple[object, LanguageModel] | None = None
        self._runtime: tuple[object, Runtime, list[str]] | None = None
        self._engines: dict[str, PreparedEngine] = {}
        self._may_hold_much = False
        self._heads: Heads | None = None

    @property
    def reserved_bytes(self) -> int:
        """Held by the last runtime's cache, which the next would replace."""
        return self._runtime[1].cache_bytes()[1] if self._runtime else 0

    def model(self, spec: RunSpec, report: OnProgress) -> tuple[LanguageModel, float | None]:
        files = files_for_llama_cpp(spec, report)
        wanted = (
            spec.model_dump(include=_LOADED_BY),
            (files, spec.device),
            _modification_times(files.path if files else expand_home(spec.model)),
        )
        if self._model and self._model[0] == wanted:
            return self._model[1], None
        self._model, self._runtime, self._engines, self._heads = None, None, {}, None
        self._free_memory()
        # A load that fails leaves its garbage too.
        self._may_hold_much = True
        model, load_ms = timed(lambda: load_model(spec, files, report))
        self._may_hold_much = (model.info.parameters or 0) > _FEW_PARAMETERS
        self._model = wanted, model
        return model, load_ms

    def runtime(
        self, model: LanguageModel, spec: RunSpec, shape: CacheShape, report: OnProgress
    ) -> tuple[Runtime, list[str], float | None]:
        wanted = (spec.runtime, spec.flash_attention, spec.kv_cache_type, spec.threads, shape)
        if self._runtime and self._runtime[0] == wanted:
            return self._runtime[1], self._runtime[2], None
        if self._runtime:
            self._runtime = None
            self._free_memory()
        (runtime, notes), runtime_ms = timed(lambda: model.runtime(spec, shape, report))
        self._runtime = wanted, runtime, notes
        return runtime, notes, runtime_ms

    def engine(
        self, model: LanguageModel, name: str, report: OnProgress
    ) -> tuple[PreparedEngine, float | None]:
        model.vocabulary.check_has_eos()
        if name in self._engines:
            return self._engines[name], None
        report(f"Preparing {name}", None)
        self._engines[name], engine_ms = timed(lambda: PreparedEngine(name, model.vocabulary))
        return self._engines[name], engine_ms

    def heads(self, model: LanguageModel, spec: RunSpec, report: OnProgress) -> Heads:
        if self._heads is None:
            report("Loading the prediction heads", None)
            self._heads = _find_heads(spec, model)
        return self._heads

    def _free_memory(self) -> None:
        """Two models, or two caches, may not fit at once. A collection takes a while, though."""
        if self._may_hold_much:
            gc.collect()
            release_memory()


def _find_heads(spec: RunSpec, model: LanguageModel) -> Heads:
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


def _modification_times(path: Path) -> list[tuple[str, int]]:
    """A local model that was saved again must be loaded again."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(file.name, file.stat().st_mtime_ns) for file in files if file.is_file()]
