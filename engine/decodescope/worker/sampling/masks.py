"""A batch's grammar masks, from each request's matcher to the masked logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from decodescope.errors import GrammarError
from decodescope.worker.device import host_rows
from decodescope.worker.grammars.cursor import Cursor, FreeCursor, can_roll_back
from decodescope.worker.grammars.matchers import Matchers
from decodescope.worker.kernels.sampler import apply_masks
from decodescope.worker.requests.position import Position
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.timing.stopwatch import time_call, timed
from decodescope.worker.tokenization.vocabulary import Vocabulary


class Masked(NamedTuple):
    allowed: Tensor
    # With −inf for every other token.
    logits: Tensor


def masked_by(logits: Tensor, masks: Tensor) -> Masked:
    """`masks` has a bit for each token, in bytes, and is where the logits are."""
    if logits.is_cpu:
        flags, masked = apply_masks(host_rows(logits), masks.numpy())
        return Masked(torch.from_numpy(flags.view(bool)), torch.from_numpy(masked))
    from decodescope.worker.gpu_kernels import sampler

    return Masked(*sampler.apply_masks(logits, masks))


class Masks:
    """An engine's failure fails that request alone."""

    def __init__(
        self, matchers: Matchers, vocabulary: Vocabulary, positions: int, device: torch.device
    ) -> None:
        self._matchers = matchers
        self._vocabulary = vocabulary
        host = torch.zeros(
            positions, vocabulary.mask_words, dtype=torch.int32, pin_memory=device.type == "cuda"
        )
        self._rows = list(host.numpy())
        self._bytes = host.view(torch.uint8)
        self._row_bytes = [row.data for row in self._bytes.numpy()]
        # The positions whose masks are in those rows.
        self.computed: list[Position] = []

    def compile(self, request: RunningRequest) -> bool:
        """Whether its grammar was new. One that the engine refuses fails it at its first token."""
        grammar = request.spec.grammar
        if not grammar or grammar in self._matchers:
            return False
        with _failing(request):
            _, request.compile_ms = timed(lambda: self._matchers.compiled(grammar))
        return True

    def start(self, request: RunningRequest) -> None:
        if not request.spec.grammar or request.error:
            request.cursor = FreeCursor(self._vocabulary)
            return
        compiled = self._matchers.compiled(request.spec.grammar)
        request.cursor = Cursor(compiled.fork(), self._vocabulary, can_roll_back(compiled))

    def begin(self, requests: list[RunningRequest]) -> None:
        for request in requests:
            _cursor(request).begin(request.drafts)

    def compute(self, positions: list[Position]) -> None:
        """A position after a refused draft cannot count, and costs the engine nothing."""
        self.computed = positions
        for row, position in enumerate(positions):
            cursor, complete = _cursor(position.request), True
            try:
                if cursor.reach(position.depth):
                    position.mask_us += time_call(cursor.matcher.fill_mask, self._rows[row])[1]
                    position.may_end = complete = cursor.matcher.is_complete()
                    position.is_free = cursor.matcher.is_waiting()
            except GrammarError as error:
                position.error = str(error)
            mask = self._row_bytes[row]
            for eos in self._vocabulary.eos_ids:
                byte, bit = divmod(eos, 8)
                if complete:
                    mask[byte] |= 1 << bit
                else:
                    mask[byte] &= ~(1 << bit)

    def apply(self, logits: Tensor) -> Masked:
        """For the positions last computed."""
        if logits.is_cpu:
            return masked_by(logits, self._bytes)
        return masked_by(logits, self._bytes[: len(logits)].to(logits.device, non_blocking=True))

    def allows(self, position: Position, tokens: list[int]) -> list[bool]:
        """What the position's mask would say of these tokens."""
        cursor = _cursor(position.request)
        try:
            if not cursor.reach(position.depth):
                return [True] * len(tokens)
            answers, time_us = time_call(cursor.allows, tokens)
            position.may_end = not position.is_too_early_to_end or cursor.matcher.is_complete()
            position.is_free = cursor.matcher.is_waiting()
        except GrammarError as error:
            position.error = str(error)
            return [False] * len(tokens)
        position.mask_us += time_us
        return answers

    def takes_draft(self, position: Position) -> bool:
        with _failing(position.request):
            return _cursor(position.request).takes_draft(position.depth)
        return False

    def roll_back(self, positions: list[Position]) -> None:
        """To each request's last position that counts."""
        for position in positions:
            with _failing(position.request):
                _cursor(position.request).reach(position.depth)

    def advance(self, requests: list[RunningRequest]) -> None:
        """By each one's last token."""
        for request in requests:
            if not request.error and request.token_ids[-1] not in self._vocabulary.eos_ids:
                with _failing(request):
                    _cursor(request).matcher.advance(request.token_ids[-1])

    def explain_dead_end(self, position: Position) -> None:
        """For a position that got no token, which may instead be the fault of its logits."""
        self.compute([position])
        if not int.from_bytes(self._row_bytes[0], "little") % 2 ** len(self._vocabulary):
            position.error = position.error or (
                f"The grammar reached a dead end at token {position.index}: it is not complete, "
                "and no token of this model continues it. Check the rules that follow the text "
                "so far."
            )


def _cursor(request: RunningRequest) -> Cursor:
    assert request.cursor
    return request.cursor


@contextmanager
def _failing(request: RunningRequest) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        request.fail(str(error))
