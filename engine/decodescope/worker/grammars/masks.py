"""A batch's grammar masks, from each request's matcher to a bias for the logits."""

import math

import torch
from torch import Tensor

from decodescope.errors import GrammarError
from decodescope.worker.grammars.protocols import Matcher
from decodescope.worker.request import ILLEGAL_TOKEN, Request
from decodescope.worker.samplers.ours import NO_TOKEN
from decodescope.worker.stopwatch import time_call
from decodescope.worker.vocabulary import Vocabulary


class Masks:
    """An engine's failure fails that request alone."""

    def __init__(
        self, compiled: Matcher, vocabulary: Vocabulary, slots: int, device: torch.device
    ) -> None:
        self._compiled = compiled
        self._vocabulary = vocabulary
        self._pinned = device.type == "cuda"
        host = torch.zeros(slots, vocabulary.mask_words, dtype=torch.int32, pin_memory=self._pinned)
        self._rows = list(host.numpy())
        self._bytes = host.view(torch.uint8)
        self._row_bytes = [row.data for row in self._bytes.numpy()]
        # Looking up eight biases for each byte of the mask is quicker than unpacking its bits.
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -math.inf).to(device)

    def start(self, request: Request) -> None:
        request.matcher = self._compiled.fork()

    def compute(self, requests: list[Request]) -> None:
        for row, request in enumerate(requests):
            assert request.matcher
            try:
                request.mask_us += time_call(request.matcher.fill_mask, self._rows[row])[1]
            except GrammarError as error:
                request.fail(str(error))
            mask, complete = self._row_bytes[row], request.matcher.is_complete()
            for eos in self._vocabulary.eos_ids:
                byte, bit = divmod(eos, 8)
                mask[byte] = mask[byte] & ~(1 << bit) | complete << bit

    def bias(self, rows: int, width: int) -> Tensor:
        """0 for an allowed token and -inf for the rest, for the requests last computed."""
        masks = self._bytes[:rows].to(self._bias_of_byte.device, non_blocking=self._pinned)
        return self._bias_of_byte.index_select(0, masks.int().view(-1)).view(rows, -1)[:, :width]

    def allows(self, request: Request, tokens: list[int]) -> list[bool]:
        """What the request's mask would say of these tokens."""
        assert request.matcher
        text = [token for token in tokens if token >= 0 and self._vocabulary.text_pieces[token]]
        try:
            answers, time_us = time_call(request.matcher.allows, text)
        except GrammarError as error:
            request.fail(str(error))
            return [False] * len(tokens)
        request.mask_us += time_us
        allowed = {token for token, answer in zip(text, answers, strict=True) if answer}
        if set(tokens) & set(self._vocabulary.eos_ids) and request.matcher.is_complete():
            allowed.update(self._vocabulary.eos_ids)
        return [token in allowed for token in tokens]

    def advance(self, requests: list[Request], tokens: list[int]) -> None:
        for request, token in zip(requests, tokens, strict=True):
            assert request.matcher
            if request.error or token == ILLEGAL_TOKEN or token in self._vocabulary.eos_ids:
                continue
            try:
                self._check_dead_end(request) if token == NO_TOKEN else request.matcher.advance(
                    token
                )
            except GrammarError as error:
                request.fail(str(error))

    def _check_dead_end(self, request: Request) -> None:
        self.compute([request])
        if not int.from_bytes(self._row_bytes[0], "little") % 2 ** len(self._vocabulary):
            raise GrammarError(
                f"The grammar reached a dead end at token {len(request.token_ids)}: it is not "
                "complete, and no token of this model continues it. Check the rules that follow "
                "the text so far."
            )
