"""A batch's grammar masks, from each request's matcher to a bias for the logits."""

import math

import torch
from torch import Tensor

from decodescope.errors import GrammarError
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.request import NO_TOKEN, Request
from decodescope.worker.vocabulary import Vocabulary


class Masks:
    def __init__(
        self, compiled: Matcher, vocabulary: Vocabulary, slots: int, device: torch.device
    ) -> None:
        self._compiled = compiled
        self._eos_ids = vocabulary.eos_ids
        self._pinned = device.type == "cuda"
        words = (len(vocabulary) + 31) // 32
        self._host = torch.zeros(slots, words, dtype=torch.int32, pin_memory=self._pinned)
        self._rows = list(self._host.numpy())
        self._bytes = self._host.view(torch.uint8)
        self._row_bytes = [row.data for row in self._bytes.numpy()]
        self._size = len(vocabulary)
        # Looking up eight biases for each byte of the mask is quicker than unpacking its bits.
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -math.inf).to(device)

    def start(self, request: Request) -> None:
        request.matcher = self._compiled.fork()

    def compute(self, requests: list[Request]) -> None:
        for row, request in enumerate(requests):
            assert request.matcher
            try:
                request.matcher.fill_mask(self._rows[row])
            except GrammarError as error:
                request.fail(str(error))
            # An engine may allow an EOS token because its spelling happens to fit the grammar.
            if not request.matcher.is_complete():
                for eos in self._eos_ids:
                    self._row_bytes[row][eos >> 3] &= ~(1 << (eos & 7))

    def bias(self, rows: int, width: int) -> Tensor:
        """0 for an allowed token and -inf for the rest."""
        masks = self._bytes[:rows].to(self._bias_of_byte.device, non_blocking=self._pinned)
        return self._bias_of_byte.index_select(0, masks.int().view(-1)).view(rows, -1)[:, :width]

    def advance(self, requests: list[Request], tokens: list[int]) -> None:
        for row, (request, token) in enumerate(zip(requests, tokens, strict=True)):
            assert request.matcher
            try:
                if token != NO_TOKEN and not request.error:
                    request.matcher.advance(token)
                elif not int.from_bytes(self._row_bytes[row], "little") % 2**self._size:
                    raise GrammarError(
                        f"The grammar reached a dead end at token {request.token_count}: it is not "
                        "complete, and no token of this model continues it. Check the rules that "
                        "follow the text so far."
                    )
            except GrammarError as error:
                request.fail(str(error))
