"""Record, store and analyse LLM decoding. Nothing here needs Qt; see docs/python.md."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
_API = (
    "DecodescopeError",
    "Engine",
    "RunSpec",
    "Session",
    "compare",
    "load",
    "report",
    "run",
    "table",
)


def __getattr__(name: str) -> Any:
    # Late, so that the engine process and the window do not wait for imports that they do not need.
    if name not in _API:
        raise AttributeError(f"module 'decodescope' has no attribute {name!r}")
    return getattr(import_module("decodescope.api"), name)
