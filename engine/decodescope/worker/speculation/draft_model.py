"""Drafts with a smaller model that has the target's vocabulary."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor

from decodescope.errors import DecodescopeError
from decodescope.formatting import common_prefix_length
from decodescope.worker.device import upload
from decodescope.worker.models.runtime import ChainingRuntime, LanguageModel, Runtime
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.speculation.drafter import Pick


@dataclass
class _Row:
    # The output tokens that its cache holds, and the drafts that it holds after those.
    known: int = 0
    ahead: list[int] = field(default_factory=list)


class ModelDrafter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._takes_tensors = runtime if isinstance(runtime, ChainingRuntime) else None
        self._rows: list[_Row] = []

    def admit(self, request: RunningRequest) -> None:
        self._runtime.admit(request.prompt_ids, rewindable=True)
        self._rows.append(_Row())

    def draft(self, requests: list[RunningRequest], length: int, pick: Pick) -> None:
        unread = [
            request.token_ids[row.known :]
            for request, row in zip(requests, self._rows, strict=True)
        ]
        logits = self._runtime.forward(unread)
        self._rows = [_Row(len(request.token_ids)) for request in requests]
        if len(logits) > len(requests):
            ends = np.array(list(accumulate(map(len, unread))))
            logits = logits[upload(ends - 1, logits.device)]
        for depth in range(length):
            tokens = pick(logits)
            if depth + 1 < length:
                logits = self._read(tokens)
        for request, row in zip(requests, self._rows, strict=True):
            row.ahead = request.drafts[:-1]

    def _read(self, tokens: Tensor) -> Tensor:
        if self._takes_tensors:
            return self._takes_tensors.forward_one(tokens)
        return self._runtime.forward(tokens[:, None].tolist())

    def settle(self, requests: list[RunningRequest], counts: list[int]) -> None:
        wrong = []
        for request, row in zip(requests, self._rows, strict=True):
            # The last token stays unread, since the next draft needs its logits.
            right = common_prefix_length(row.ahead, request.token_ids[row.known : -1])
            wrong.append(len(row.ahead) - right)
            row.known += right
        self._runtime.rewind(wrong)

    def release(self, row: int) -> None:
        self._runtime.release(row)
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def reset(self) -> None:
        self._runtime.reset()
        self._rows = []


def check_vocabulary(draft: LanguageModel, target: LanguageModel, name: str) -> None:
    pieces, wanted = draft.vocabulary.pieces, target.vocabulary.pieces
    if pieces == wanted:
        return
    difference = f"it has {len(pieces):,} tokens, and the target has {len(wanted):,}"
    if len(pieces) == len(wanted):
        token = next(token for token, piece in enumerate(pieces) if piece != wanted[token])
        texts = draft.table.texts[token], target.table.texts[token]
        difference = f"its token {token} is {texts[0]}, and the target's is {texts[1]}"
    raise DecodescopeError(
        f"The draft model {name} has another vocabulary: {difference}. "
        "Choose a model of the target's family, or the drafter ngram."
    )
