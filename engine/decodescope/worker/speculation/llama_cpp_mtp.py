"""Drafts with a GGUF's first multi-token prediction head, in a llama.cpp context of its own.

At each position the head reads that position's token, and the target's state at the one before.
For a further draft it reads its own state instead.
"""

import ctypes
import weakref
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
import torch
from numpy.typing import NDArray

from decodescope.errors import DecodescopeError
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.models.llama_cpp.library import logged
from decodescope.worker.models.llama_cpp.runtime import (
    LlamaCppRuntime,
    SequenceRows,
    context_options,
)
from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.speculation.drafter import Pick

States = NDArray[np.float32]


@dataclass
class _Row:
    sequence: int
    # The head has read the text for good up to here. The target's states go with the tokens after.
    settled: int
    states: States


class LlamaCppMtpDrafter(SequenceRows[_Row]):
    def __init__(self, target: Runtime, spec: RunSpec, shape: CacheShape) -> None:
        assert isinstance(target, LlamaCppRuntime)
        self._target, model = target, target.handle.model
        options = context_options(spec, shape, torch.get_num_threads())
        options.ctx_type, options.n_rs_seq = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, 0
        options.ctx_other = target.context
        with logged() as log:
            self._context: Any = llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            raise DecodescopeError(
                f"llama.cpp cannot run the prediction head of {spec.model}: {log.reason}. "
                "Choose the drafter ngram, or a draft model."
            )
        # For every token: some heads' graphs do not pick out those that have logits.
        llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
        super().__init__(self._context)
        self._batch: Any = llama_cpp.llama_batch_ext_init(self._context)
        weakref.finalize(self, _free, self._batch, self._context, target).atexit = False
        self._state_width = llama_cpp.llama_model_n_embd_out(model)
        self._width = llama_cpp.llama_vocab_n_tokens(target.handle.vocab)

    def admit(self, request: RunningRequest) -> None:
        ids, states = request.prompt_ids, self._target.hidden.numpy()
        # The first token has no state before it.
        earlier = np.concatenate([np.zeros_like(states[:1]), states[:-1]])
        row, most = (
            _Row(self._target.newest_sequence, len(ids), states[-1:]),
            llama_cpp.llama_n_batch(self._context),
        )
        for start in range(0, len(ids), most):
            self._read([(row, start, ids[start : start + most], earlier[start : start + most])])
        self._rows.append(row)

    def draft(self, requests: list[RunningRequest], length: int, pick: Pick) -> None:
        parts = []
        for request, row in zip(requests, self._rows, strict=True):
            # The last round's drafts were read with the head's own states.
            llama_cpp.llama_memory_seq_rm(self._memory, row.sequence, row.settled, -1)
            parts.append((row, row.settled, request.tokens_from(row.settled), row.states))
            row.settled += len(row.states)
        ends = self._read(parts)
        for depth in range(length):
            logits = self._outputs(llama_cpp.llama_get_logits_ith, ends, self._width)
            tokens = pick(torch.from_numpy(logits)).tolist()
            if depth + 1 < length:
                states = self._outputs(
                    llama_cpp.llama_get_embeddings_nextn_ith, ends, self._state_width
                )
                fed = zip(self._rows, tokens, states, strict=True)
                ends = self._read(
                    [(row, row.settled + depth, [token], state[None]) for row, token, state in fed]
                )

    def settle(self, requests: list[RunningRequest], counts: list[int]) -> None:
        new_states = self._target.hidden.split([len(request.drafts) + 1 for request in requests])
        for row, states, count in zip(self._rows, new_states, counts, strict=True):
            row.states = states[:count].numpy()

    def _read(self, parts: list[tuple[_Row, int, list[int], States]]) -> list[int]:
        """A part is a row, a position, tokens and their states. Gives each one's last index."""
        llama_cpp.llama_batch_ext_clear(batch := self._batch)
        ends = {}
        for row, start, tokens, states in sorted(parts, key=lambda part: part[0].sequence):
            for position, (token, state) in enumerate(zip(tokens, states, strict=True), start):
                index = llama_cpp.llama_batch_ext_add_token(batch, row.sequence, token)
                place: Any = (llama_cpp.llama_pos * 4)(position)
                llama_cpp.llama_batch_ext_set_pos(batch, index, place)
                data = state.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                llama_cpp.llama_batch_ext_set_embd_state(
                    batch, index, llama_cpp.llama_embd(data, 1, self._state_width)
                )
            llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
            ends[row.sequence] = index
        if status := llama_cpp.llama_process(
            self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch
        ):
            raise DecodescopeError(
                f"llama.cpp failed to run the prediction head, with the status {status}."
            )
        return [ends[row.sequence] for row, *_ in parts]

    def _outputs(self, get: Any, indices: list[int], width: int) -> States:
        return np.stack(
            [np.ctypeslib.as_array(get(self._context, index), (width,)) for index in indices]
        )


def _free(batch: Any, context: Any, target: LlamaCppRuntime) -> None:
    """It holds the target until then, whose context must outlive this one."""
    llama_cpp.llama_batch_ext_free(batch)
    llama_cpp.llama_free(context)
