"""The ways of choosing a token under a grammar. Each is the middle of the loop's step."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.session.records import GrammarCheck
from decodescope.worker.device import download, upload
from decodescope.worker.kernels.sampler import NO_TOKEN
from decodescope.worker.requests.position import Position
from decodescope.worker.sampling.masks import Masked, Masks
from decodescope.worker.sampling.ours import DenseDistribution
from decodescope.worker.sampling.stage import Draw, Sampler
from decodescope.worker.timing.clock import Clock

# Past this many survivors, one full mask is the quicker way to check them.
MAX_CHECKED = 256


class Selection(NamedTuple):
    draw: Draw
    # The draw's tokens on the host, there once the device has finished.
    tokens: Tensor
    masked: Masked | None = None
    # Whether a grammar had a say without its mask being computed.
    unmasked: bool = False
    # The total variation distance from the distribution of mask-first.
    shift: Tensor | None = None
    # On the host: where relaxed acceptance would take the draft.
    close_enough: Tensor | None = None

    def rows(self, rows: Tensor, tokens: Tensor) -> "Selection":
        """What the probe needs of these rows, which ended with these tokens."""
        distribution = self.draw.distribution
        draw = Draw(tokens, distribution and distribution.rows(rows))
        masked = self.masked and Masked(*(values[rows] for values in self.masked))
        return Selection(draw, tokens, masked, self.unmasked)


class Strategy(Protocol):
    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection: ...


@dataclass
class Unconstrained:
    sampler: Sampler

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection:
        draw = self.sampler(logits, positions, clock)
        return Selection(draw, download(draw.tokens))


@dataclass
class MaskFirst:
    sampler: Sampler
    masks: Masks

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection:
        masked = self.mask(logits, positions, clock)
        draw = self.sampler(masked.logits, positions, clock)
        return Selection(draw, download(draw.tokens), masked)

    def mask(self, logits: Tensor, positions: list[Position], clock: Clock) -> Masked:
        # On a GPU the forward pass may still be running.
        if self.masks.computed is not positions:
            with clock.host("grammar_mask"):
                self.masks.compute(positions)
        with clock.device("mask_apply", logits):
            return self.masks.apply(logits)

    def final(self, free: Tensor, masked: Tensor, allowed: Tensor) -> Tensor:
        """What is drawn from, given the sampler's distributions without and with the mask."""
        return masked


class SampleFirst(MaskFirst):
    """Draws with no mask and checks that token. Only a miss is masked and drawn again."""

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection:
        tokens = self.attempt(logits, positions, clock)
        rows = [row for row, position in enumerate(positions) if position.check != GrammarCheck.HIT]
        if rows:
            again = [positions[row] for row in rows]
            with clock.device("mask_apply", logits):
                own_logits = logits[upload(np.array(rows), logits.device)]
            drawn = self.redraw(own_logits, again, clock)
            clock.wait()
            tokens[rows] = drawn.numpy()
        draw = Draw(upload(tokens, logits.device))
        return Selection(draw, torch.from_numpy(tokens), unmasked=True)

    def attempt(self, logits: Tensor, positions: list[Position], clock: Clock) -> NDArray[np.int64]:
        """A token for each position, good only where it sets `check` to HIT."""
        tokens = Unconstrained(self.sampler)(logits, positions, clock).tokens
        clock.wait()
        with clock.host("grammar_mask"):
            for position, token in zip(positions, tokens.tolist(), strict=True):
                position.check = (
                    GrammarCheck.HIT
                    if self.masks.allows(position, [token])[0]
                    else GrammarCheck.MISS
                )
        return tokens.numpy().copy()

    def redraw(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        return MaskFirst.__call__(self, logits, positions, clock).tokens

    def final(self, free: Tensor, masked: Tensor, allowed: Tensor) -> Tensor:
        hits = free * allowed
        return hits + (free - hits).sum(-1, keepdim=True) * masked


class TruncateFirst(SampleFirst):
    """Checks the survivors of top-k, top-p and min-p, and draws among the legal ones."""

    def attempt(self, logits: Tensor, positions: list[Position], clock: Clock) -> NDArray[np.int64]:
        with clock.device("sampling", logits):
            free = self.sampler.probabilities(logits, positions)
            best = free.topk(min(MAX_CHECKED + 1, free.shape[-1])).indices
            ids, weights = download(best), download(free.gather(-1, best))
        clock.wait()
        legal = np.zeros(weights.shape, bool)
        with clock.host("grammar_mask"):
            for row, count in enumerate((weights.numpy() > 0).sum(-1)):
                positions[row].check = GrammarCheck.TOO_MANY
                if count <= MAX_CHECKED:
                    legal[row, :count] = self.masks.allows(
                        positions[row], ids[row, :count].tolist()
                    )
                    positions[row].check = (
                        GrammarCheck.HIT if legal[row].any() else GrammarCheck.MISS
                    )
        with clock.host("sampling"):
            cumulative = np.where(legal, weights.numpy(), 0).cumsum(-1, dtype=float)
            points = np.array([position.uniform() for position in positions]) * cumulative[:, -1]
            drawn = (cumulative > points[:, None]).argmax(-1)
            return np.asarray(ids.numpy()[np.arange(len(drawn)), drawn])

    def redraw(self, logits: Tensor, positions: list[Position], clock: Clock) -> Tensor:
        if all(position.check == GrammarCheck.MISS for position in positions):
            return super().redraw(logits, positions, clock)
        allowed, masked = self.mask(logits, positions, clock)
        with clock.device("sampling", logits):
            free, masked = (
                self.sampler.probabilities(scores, positions) for scores in (logits, masked)
            )
            final = DenseDistribution(self.final(free, masked, allowed))
            return download(final.pick(self.sampler.uniforms(positions)))

    def final(self, free: Tensor, masked: Tensor, allowed: Tensor) -> Tensor:
        hits = free * allowed
        held = hits.sum(-1, keepdim=True)
        return torch.where(held > 0, hits / held, masked)


@dataclass
class FullMaskReplay:
    """Gives each position the tokens that it had before, now with the full mask."""

    strategy: MaskFirst

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection:
        masked = self.strategy.mask(logits, positions, clock)
        tokens = torch.tensor(
            [position.request.forced_token(position.index) for position in positions]
        )
        sampler, final, shift = self.strategy.sampler, None, None
        if sampler.is_ours and not sampler.is_greedy:
            mask_first = sampler.probabilities(masked.logits, positions)
            final = self.strategy.final(
                sampler.probabilities(logits, positions), mask_first, masked.allowed
            )
            shift = (final - mask_first).abs().sum(-1) / 2
        draw = Draw(tokens.to(logits.device), None if final is None else DenseDistribution(final))
        return Selection(draw, tokens, masked, shift=shift)


@dataclass
class Forced:
    """Does all the work of choosing, and then gives each request the token that it must have."""

    strategy: Strategy
    masks: Masks | None

    def __call__(self, logits: Tensor, positions: list[Position], clock: Clock) -> Selection:
        selection = self.strategy(logits, positions, clock)
        with clock.device("probe", logits):
            tokens = np.array(
                [position.request.forced_token(position.index) for position in positions]
            )
            for position, token in zip(positions, tokens.tolist(), strict=True):
                # Drafts can run past the end of the text.
                if token != NO_TOKEN:
                    self._check(position, token)
            draw = selection.draw._replace(tokens=upload(tokens, logits.device))
        return selection._replace(draw=draw, tokens=torch.from_numpy(tokens))

    def _check(self, position: Position, token: int) -> None:
        """Advancing by a masked token can abort the process."""
        spent = position.mask_us
        if self.masks and not self.masks.allows(position, [token])[0]:
            position.error = position.error or (
                f"This grammar engine does not allow token {position.index} of the text that it "
                "was made to follow. Let the variants run freely."
            )
        position.mask_us = spent


def make_strategy(name: str, sampler: Sampler, masks: Masks) -> MaskFirst:
    # Greedy leaves one survivor, the token that sample-first checks.
    truncating = SampleFirst if sampler.is_greedy else TruncateFirst
    strategies = {
        "mask-first": MaskFirst,
        "sample-first": SampleFirst,
        "truncate-first": truncating,
    }
    return strategies[name](sampler, masks)
