"""Speeds up the import of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Their objects are no garbage, and looking through them takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        # Or the next collection would look through them all.
        gc.freeze()
        gc.enable()
