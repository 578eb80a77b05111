"""Record, store and analyse LLM decoding. Nothing here needs Qt; see docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "BestConfiguration",
    "DecodescopeError",
    "Engine",
    "ExperimentResult",
    "LoadResult",
    "RunSpec",
    "Server",
    "Session",
    "best_configuration",
    "compare",
    "compare_loads",
    "fix",
    "load",
    "markdown",
    "record",
    "record_vllm",
    "report",
    "run",
    "sweep",
    "sweep_launch",
    "sweep_load",
    "table",
    "try_cure",
]

if TYPE_CHECKING:
    from decodescope.api import (
        BestConfiguration,
        DecodescopeError,
        Engine,
        ExperimentResult,
        LoadResult,
        RunSpec,
        Server,
        Session,
        best_configuration,
        compare,
        compare_loads,
        fix,
        load,
        markdown,
        record,
        record_vllm,
        report,
        run,
        sweep,
        sweep_launch,
        sweep_load,
        table,
        try_cure,
    )
else:

    def __getattr__(name: str) -> object:
        # Late, so that the engine process and the window do not wait for imports they do not need.
        if name not in __all__:
            raise AttributeError(f"module 'decodescope' has no attribute {name!r}")
        return getattr(import_module("decodescope.api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
