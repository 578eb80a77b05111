"""A llama.cpp context, in which each request is a sequence with a cache of its own."""

import ctypes
import re
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter_ns
from typing import Any, Generic, Protocol, TypeVar

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from decodescope.errors import DecodescopeError
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.environment import usable_cores
from decodescope.worker.models.llama_cpp.library import logged
from decodescope.worker.models.llama_cpp.tokenizer import ModelHandle
from decodescope.worker.models.runtime import CacheShape
from decodescope.worker.timing.stalls import helpers_of

_FLASH_ATTENTION = {
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
# ggml's numbers for them.
_CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}
_CACHE_SIZE = re.compile(r"(?:KV|RS) buffer size = +([\d.]+) MiB")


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


@dataclass
class _Row:
    sequence: int
    length: int = 0


class LlamaCppRuntime(SequenceRows[_Row]):
    name = LLAMA_CPP
    device = torch.device("cpu")

    def __init__(
        self, handle: ModelHandle, spec: RunSpec, shape: CacheShape, is_all_on_gpu: bool
    ) -> None:
        self.leaves_the_host_free = is_all_on_gpu
        self.handle, self.hidden = handle, torch.empty(0)
        self._state_width = llama_cpp.llama_model_n_embd_out(handle.model) if shape.hidden else 0
        self._slots, self._threads = shape.slots, torch.get_num_threads()
        self.leaves_a_core_free = usable_cores() > (1 if is_all_on_gpu else self._threads)
        self._width = llama_cpp.llama_vocab_n_tokens(handle.vocab)
        with logged() as log:
            context = llama_cpp.llama_init_from_model(
                handle.model, context_options(spec, shape, self._threads)
            )
        if not context:
            raise DecodescopeError(
                f"llama.cpp cannot set up the cache: {log.reason}. Try a smaller batch or "
                "token limit, fewer GPU layers, or another type of cache."
            )
        self.context: Any = context
        if shape.hidden:
            llama_cpp.llama_set_embeddings_nextn(context, True, False)
        super().__init__(context)
        self._most_tokens = llama_cpp.llama_n_batch(context)
        self._batch: Any = llama_cpp.llama_batch_init(self._most_tokens, 0, 1)
        weakref.finalize(self, _free, self._batch, context, handle).atexit = False
        # ctypes makes a new object at each reading of a field.
        self._fields = tuple(
            getattr(self._batch, name) for name in ("token", "pos", "n_seq_id", "seq_id", "logits")
        )
        self._reserved_bytes = round(
            2**20 * sum(map(float, _CACHE_SIZE.findall("".join(log.lines))))
        )
        self._cells = llama_cpp.llama_n_ctx(context)
        self._views: dict[tuple[int, int], Tensor] = {}
        self._waiter = ThreadPoolExecutor(1)
        self._helpers = [] if is_all_on_gpu else helpers_of(lambda: self.admit([0]), self._threads)
        self.reset()

    @property
    def cached_tokens(self) -> int:
        return sum(row.length for row in self._rows)

    @property
    def newest_sequence(self) -> int:
        return self._rows[-1].sequence

    def admit(self, prompt_ids: list[int], rewindable: bool = False) -> Tensor:
        taken = {row.sequence for row in self._rows}
        self._rows.append(row := _Row(min(set(range(self._slots)) - taken)))
        states = []
        for start in range(0, len(prompt_ids), self._most_tokens):
            end = start + self._most_tokens
            count = self._decode(
                [(row, prompt_ids[start:end])], outputs=int(end >= len(prompt_ids))
            )
            states += [self._states(count)] if self._state_width else []
        if states:
            self.hidden = torch.cat(states)
        return self._logits(1)

    def forward(self, tokens: list[list[int]]) -> Tensor:
        return self._collect(*self._start(tokens))

    def launch(self, tokens: list[list[int]]) -> Future[tuple[Tensor, int]]:
        started = self._start(tokens)
        return self._waiter.submit(lambda: (self._collect(*started), perf_counter_ns()))

    def rewind(self, counts: list[int]) -> None:
        for row, count in zip(self._rows, counts, strict=True):
            row.length -= count
            if count and not llama_cpp.llama_memory_seq_rm(
                self._memory, row.sequence, row.length, -1
            ):
                raise DecodescopeError(
                    "llama.cpp cannot roll this model's state back after a rejected draft. "
                    "Run it without a drafter."
                )

    def helper_threads(self) -> list[int]:
        return self._helpers

    def cache_bytes(self) -> tuple[int, int]:
        return self._reserved_bytes * self.cached_tokens // self._cells, self._reserved_bytes

    def _start(self, tokens: list[list[int]]) -> tuple[int, list[int] | None]:
        """The count of outputs, and where each row's are among them if they are out of order."""
        parts = list(zip(self._rows, tokens, strict=True))
        # llama.cpp joins sequences in one pass only where their numbers follow each other.
        ordered = sorted(parts, key=lambda part: part[0].sequence)
        count = self._decode(ordered)
        if ordered == parts:
            return count, None
        lengths = (len(fed) for _, fed in ordered)
        ends = dict(zip((row.sequence for row, _ in ordered), accumulate(lengths), strict=True))
        return count, [
            at
            for row, fed in parts
            for at in range(ends[row.sequence] - len(fed), ends[row.sequence])
        ]

    def _collect(self, count: int, places: list[int] | None) -> Tensor:
        logits = self._logits(count)
        if self._state_width:
            self.hidden = self._states(count)[places or slice(None)]
        return logits if places is None else torch.from_numpy(logits.numpy()[places])

    def _decode(self, parts: list[tuple[_Row, list[int]]], outputs: int | None = None) -> int:
        """Asks for the logits after every token, or only for `outputs`: the last one, or none."""
        ids, positions, sequence_counts, sequences, is_output = self._fields
        count = 0
        for row, tokens in parts:
            for token in tokens:
                ids[count], positions[count], is_output[count] = token, row.length, outputs is None
                sequence_counts[count], sequences[count][0] = 1, row.sequence
                count, row.length = count + 1, row.length + 1
        if outputs:
            is_output[count - 1] = True
        self._batch.n_tokens = count
        if status := llama_cpp.llama_decode(self.context, self._batch):
            raise DecodescopeError(
                f"llama.cpp failed to decode, with the status {status}. Try a smaller batch, "
                "or fewer GPU layers."
            )
        return count

    def _states(self, count: int) -> Tensor:
        pointer = llama_cpp.llama_get_embeddings_nextn(self.context)
        return torch.from_numpy(np.ctypeslib.as_array(pointer, (count, self._state_width)).copy())

    def _logits(self, count: int) -> Tensor:
        """A view of llama.cpp's own buffer. Asking for it calls `llama_synchronize`."""
        pointer: Any = llama_cpp.llama_get_logits(self.context)
        if not pointer:
            raise DecodescopeError("The model gives no logits. Choose one that generates text.")
        if (key := (ctypes.addressof(pointer.contents), count)) not in self._views:
            self._views[key] = torch.from_numpy(
                np.ctypeslib.as_array(pointer, (count, self._width))
            )
        return self._views[key]


def context_options(spec: RunSpec, shape: CacheShape, threads: int) -> Any:
    options, widest = llama_cpp.llama_context_default_params(), max(shape.widths)
    options.n_seq_max, options.kv_unified = shape.slots, False
    options.n_ctx = shape.slots * shape.capacity
    options.n_outputs_max = shape.slots * widest
    options.n_batch = max(options.n_batch, options.n_outputs_max)
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type = _FLASH_ATTENTION[spec.flash_attention]
    options.type_k = options.type_v = _CACHE_TYPES[spec.kv_cache_type]
    # A sliding window or a recurrent state would otherwise forget what a rewind needs.
    options.swa_full, options.n_rs_seq = widest > 1, widest - 1
    options.no_perf = True
    return options


def _free(batch: Any, context: Any, handle: ModelHandle) -> None:
    """It holds the model until then, which must outlive its context."""
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
