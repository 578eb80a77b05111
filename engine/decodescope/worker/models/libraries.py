"""Which library runs a model. Each is imported only when it is used, since that takes seconds."""

from typing import TYPE_CHECKING

from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import why_engine_missing
from decodescope.llama_cpp_build import why_llama_cpp_missing
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import is_set
from decodescope.worker.models.files import ModelFiles
from decodescope.worker.models.gguf_files import GgufFiles, find_gguf
from decodescope.worker.models.progress import OnProgress

if TYPE_CHECKING:
    from decodescope.worker.models.runtime import LanguageModel

LLAMA_CPP_SETTINGS = ("gpu_layers", "flash_attention", "kv_cache_type")
_TRANSFORMERS_SETTINGS = ("dtype", "random_weights")


def files_for_llama_cpp(spec: RunSpec, report: OnProgress) -> GgufFiles | None:
    """None for a model that transformers is to run. Refuses the other library's settings."""
    files = (
        find_gguf(spec.model, spec.revision, report)
        if spec.runtime in ("auto", LLAMA_CPP)
        else None
    )
    if not files and spec.runtime == LLAMA_CPP:
        raise DecodescopeError(f"llama.cpp runs only GGUF files, and {spec.model} is not one.")
    for key in _TRANSFORMERS_SETTINGS if files else LLAMA_CPP_SETTINGS:
        if is_set(spec, key):
            cause = (
                "on llama.cpp. Leave it out, or choose the runtime transformers, which "
                "dequantises the file"
                if files
                else "without llama.cpp, which runs GGUF files. Leave it out"
            )
            raise DecodescopeError(f"The setting {key} has no effect {cause}.")
    if files and (missing := why_llama_cpp_missing()):
        raise DecodescopeError(missing)
    return files


def load_model(spec: RunSpec, files: GgufFiles | None, report: OnProgress) -> "LanguageModel":
    if files:
        from decodescope.worker.models.llama_cpp.model import LlamaCppModel

        return LlamaCppModel(spec, files, report)
    report("Starting transformers", None)
    from decodescope.worker.environment import choose_device
    from decodescope.worker.models.transformers import loading

    return loading.load_model(spec, choose_device(spec.device), report)


def load_without_weights(spec: RunSpec, report: OnProgress) -> ModelFiles:
    """With the tokenizer that a run would have. Without llama.cpp, transformers' stands in."""
    wants_llama_cpp = spec.runtime in ("auto", LLAMA_CPP) and not why_engine_missing(LLAMA_CPP)
    if wants_llama_cpp and (files := find_gguf(spec.model, spec.revision, report)):
        from decodescope.worker.models.llama_cpp.tokenizer import read_llama_cpp_files

        return read_llama_cpp_files(files)
    from decodescope.worker.models.transformers.sources import read_transformers_files

    return read_transformers_files(spec)
