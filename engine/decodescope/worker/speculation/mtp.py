"""Drafts with a checkpoint's own multi-token prediction heads.

Head n reads the state of the head before it at position t, and the token at t + n + 1. The first
reads the target's state. Past the last head, that one is run again on its own state.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from decodescope.worker.device import upload
from decodescope.worker.models.runtime import Runtime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes.attention import grouped_attention
from decodescope.worker.models.transformers.runtimes.slot_cache import SlotCache, attention_mask
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.speculation.drafter import Pick

# A mask is as large as this times the text's length.
_PROMPT_PART = 1024


@dataclass
class _Row:
    # The target's states from this position on, which some head has yet to read for good.
    start: int
    states: Tensor


class MtpDrafter:
    def __init__(
        self, heads: Any, model: Model, target: Runtime, slots: int, capacity: int
    ) -> None:
        self._heads, self._model, self._target = heads, model, target
        self._device: torch.device = next(heads.layers.parameters()).device
        self._cache_positions = torch.arange(capacity, device=self._device)
        self._rows: list[_Row] = []
        self._longest = 0
        example: Any = DynamicCache()
        state = heads.shared_head.weight.new_zeros(1, 1, model.config.hidden_size).to(self._device)
        for head in range(len(heads.layers)):
            self._call(
                head,
                state,
                self._cache_positions[None, :1],
                self._cache_positions[None, :1],
                None,
                example,
            )
        states = [each for layer in example.layers for each in (layer.keys, layer.values)]
        self._cache = SlotCache(states, slots, capacity)

    def admit(self, request: RunningRequest) -> None:
        states, ids = self._target.hidden.to(self._device), request.prompt_ids
        settled = max(0, len(ids) - len(self._heads.layers))
        for start in range(0, settled, _PROMPT_PART):
            part = states[None, start : min(start + _PROMPT_PART, settled)]
            for head in range(len(self._heads.layers)):
                tokens = upload(np.array([ids[start + head + 1 :][: part.shape[1]]]), self._device)
                part = self._run(head, part, tokens, [start], first_row=len(self._rows))
        self._rows.append(_Row(settled, states[settled:].clone()))

    def draft(self, requests: list[RunningRequest], length: int, pick: Pick) -> None:
        count, rows = len(self._heads.layers), self._rows
        starts, sizes = [row.start for row in rows], [len(row.states) for row in rows]
        states = pad_sequence([row.states for row in rows], batch_first=True)
        width, depths = states.shape[1], max(length, count)
        # Each row's tokens after its start, with room for its drafts.
        padded = np.zeros((len(rows), width + depths), np.int64)
        for text, request, start, size in zip(padded, requests, starts, sizes, strict=True):
            text[:size] = request.tokens_from(start + 1)
        texts = upload(padded, self._device)
        every, ends = upload(np.array([range(len(rows)), np.subtract(sizes, 1)]), self._device)
        for depth in range(depths):
            if depth < count:
                states = self._run(depth, states, texts[:, depth : depth + width], starts)
                last = states[every, ends][:, None]
            else:
                after = np.add(starts, sizes) + depth - count
                tokens = texts[every, ends + depth][:, None]
                last = self._run(count - 1, last, tokens, after.tolist())
            # A head that drafts nothing now must still read the text, for a later round.
            if depth < length:
                texts[every, ends + (depth + 1)] = pick(self._logits(last[:, 0])).to(self._device)

    def settle(self, requests: list[RunningRequest], counts: list[int]) -> None:
        fed = [len(request.drafts) + 1 for request in requests]
        new_states = self._target.hidden.to(self._device).split(fed)
        for row, new, count in zip(self._rows, new_states, counts, strict=True):
            # The later heads read drafts at the last few positions, and must read those again.
            done = max(0, len(row.states) - len(self._heads.layers) + 1)
            row.start, row.states = row.start + done, torch.cat([row.states[done:], new[:count]])

    def release(self, row: int) -> None:
        self._cache.move(len(self._rows) - 1, row, self._longest)
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def reset(self) -> None:
        self._cache.clear()
        self._rows = []

    def _run(
        self, head: int, states: Tensor, ids: Tensor, starts: list[int], first_row: int = 0
    ) -> Tensor:
        width = states.shape[1]
        positions = upload(np.add.outer(starts, range(width)), self._device)
        length = max(starts) + width
        self._cache.aim(positions, length, first_row)
        self._longest = max(self._longest, length)
        mask = attention_mask(positions, self._cache_positions[:length], None, states.dtype)
        return self._call(head, states, ids, positions + head + 1, mask, self._cache)

    def _call(
        self,
        head: int,
        states: Tensor,
        ids: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        cache: Any,
    ) -> Tensor:
        heads = self._heads
        embedded = heads.embed_tokens(ids.to(heads.embed_tokens.weight.device)).to(self._device)
        states = heads.layers[head](
            embedded,
            states,
            position_embeddings=heads.rotary_emb(embedded, position_ids=positions),
            attention_mask=mask,
            position_ids=positions,
            slot_attention=grouped_attention,
            **{self._model.cache_name: cache},
        )
        return heads.shared_post_norm(states) if heads.use_shared_post_norm else states  # type: ignore[no-any-return]

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._heads.shared_head(states.to(self._heads.shared_head.weight.device))
        return logits[:, : len(self._model.vocabulary)].float().to(self._model.device)
