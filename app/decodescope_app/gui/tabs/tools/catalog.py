"""Finds how the window shows a kind of result."""

from importlib import import_module
from typing import Any

from decodescope.results.kind import ResultKind


def module_of(kind: ResultKind[Any]) -> Any:
    """The one here that has the kind's name. It has the study's `TAB`."""
    return import_module(f"{__package__}.{kind.name}")
