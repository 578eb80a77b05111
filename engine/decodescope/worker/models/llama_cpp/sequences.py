"""The rows of a batch, each of which is one sequence in a llama.cpp context's memory."""

from typing import Any, Generic, Protocol, TypeVar

import llama_cpp


class _HasSequence(Protocol):
    sequence: int


Row = TypeVar("Row", bound=_HasSequence)


class SequenceRows(Generic[Row]):
    """A target and its drafter must keep their rows in the same order, so both use this."""

    def __init__(self, context: Any) -> None:
        self._memory: Any = llama_cpp.llama_get_memory(context)
        self._rows: list[Row] = []

    def release(self, row: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, self._rows[row].sequence, -1, -1)
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._rows = []
