"""The ways of choosing a token under a grammar. Each is the middle of the loop's step."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.records import Check
from decodescope.worker.clock import Clock
from decodescope.worker.device import download, upload
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.place import Place
from decodescope.worker.sampler import Draw, Sampler
from decodescope.worker.samplers.ours import NO_TOKEN, Distribution
from decodescope.worker.top import top_indices

# Past this many survivors, one full mask is the quicker way to check them.
MOST_CHECKED = 256


class Choice(NamedTuple):
    draw: Draw
    # The draw's tokens on the host, there once the device has finished.
    tokens: Tensor
    # The grammar's mask: 0 where a token is allowed, -inf elsewhere.
    bias: Tensor | None = None
    # Whether a grammar had a say without its mask being computed.
    unmasked: bool = False
    # The total variation distance from the distribution of mask-first.
    shift: Tensor | None = None
    # On the host: where relaxed acceptance would take the draft.
    close_enough: Tensor | None = None

    def rows(self, rows: Tensor, tokens: Tensor) -> "Choice":
        """What the probe needs of these rows, which ended with these tokens."""
        found = self.draw.distribution
        draw = Draw(tokens, found and found.rows(rows), self.draw.keeps_order)
        return Choice(draw, tokens, None if self.bias is None else self.bias[rows], self.unmasked)


class Strategy(Protocol):
    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice: ...


@dataclass
class Unconstrained:
    sampler: Sampler

    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice:
        draw = self.sampler(logits, places, clock)
        return Choice(draw, download(draw.tokens))


@dataclass
class MaskFirst:
    sampler: Sampler
    masks: Masks

    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice:
        bias, masked = self.mask(logits, places, clock)
        return Unconstrained(self.sampler)(masked, places, clock)._replace(bias=bias)

    def mask(self, logits: Tensor, places: list[Place], clock: Clock) -> tuple[Tensor, Tensor]:
        # On a GPU the forward pass may still be running.
        with clock.host("grammar_mask"):
            self.masks.compute(places)
        with clock.device("mask_apply"):
            bias = self.masks.bias(*logits.shape)
            return bias, logits + bias

    def final(self, free: Tensor, masked: Tensor, bias: Tensor) -> Tensor:
        """What is drawn from, given the sampler's distributions without and with the mask."""
        return masked


class SampleFirst(MaskFirst):
    """Draws with no mask and checks that token. Only a miss is masked and drawn again."""

    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice:
        tokens = self.attempt(logits, places, clock)
        if rows := [row for row, it in enumerate(places) if it.check != Check.HIT]:
            again = [places[row] for row in rows]
            with clock.device("mask_apply"):
                own_logits = logits[upload(np.array(rows), logits.device)]
            drawn = self.redraw(own_logits, again, clock)
            clock.wait()
            tokens[rows] = drawn.numpy()
        draw = Draw(upload(tokens, logits.device))
        return Choice(draw, torch.from_numpy(tokens), unmasked=True)

    def attempt(self, logits: Tensor, places: list[Place], clock: Clock) -> NDArray[np.int64]:
        """A token for each place, good only where it sets `check` to HIT."""
        tokens = Unconstrained(self.sampler)(logits, places, clock).tokens
        clock.wait()
        with clock.host("grammar_mask"):
            for place, token in zip(places, tokens.tolist(), strict=True):
                place.check = Check.HIT if self.masks.allows(place, [token])[0] else Check.MISS
        return tokens.numpy().copy()

    def redraw(self, logits: Tensor, places: list[Place], clock: Clock) -> Tensor:
        return MaskFirst.__call__(self, logits, places, clock).tokens

    def final(self, free: Tensor, masked: Tensor, bias: Tensor) -> Tensor:
        hits = free * (bias == 0)
        return hits + (free - hits).sum(-1, keepdim=True) * masked


class TruncateFirst(SampleFirst):
    """Checks the survivors of top-k, top-p and min-p, and draws among the legal ones."""

    def attempt(self, logits: Tensor, places: list[Place], clock: Clock) -> NDArray[np.int64]:
        with clock.device("sampling"):
            free = self.sampler.probabilities(logits, places)
            best = top_indices(free, min(MOST_CHECKED + 1, free.shape[-1]))
            ids, weights = download(best), download(free.gather(-1, best))
        clock.wait()
        legal = np.zeros(weights.shape, bool)
        with clock.host("grammar_mask"):
            for row, count in enumerate((weights.numpy() > 0).sum(-1)):
                places[row].check = Check.TOO_MANY
                if count <= MOST_CHECKED:
                    legal[row, :count] = self.masks.allows(places[row], ids[row, :count].tolist())
                    places[row].check = Check.HIT if legal[row].any() else Check.MISS
        with clock.host("sampling"):
            cumulative = np.where(legal, weights.numpy(), 0).cumsum(-1, dtype=float)
            points = np.array([it.uniform() for it in places]) * cumulative[:, -1]
            drawn = (cumulative > points[:, None]).argmax(-1)
            return np.asarray(ids.numpy()[np.arange(len(drawn)), drawn])

    def redraw(self, logits: Tensor, places: list[Place], clock: Clock) -> Tensor:
        if all(place.check == Check.MISS for place in places):
            return super().redraw(logits, places, clock)
        bias, masked = self.mask(logits, places, clock)
        with clock.device("sampling"):
            free, masked = (self.sampler.probabilities(it, places) for it in (logits, masked))
            return download(self.sampler.pick(Distribution(self.final(free, masked, bias)), places))

    def final(self, free: Tensor, masked: Tensor, bias: Tensor) -> Tensor:
        hits = free * (bias == 0)
        held = hits.sum(-1, keepdim=True)
        return torch.where(held > 0, hits / held, masked)


@dataclass
class Revisit:
    """Gives each place the tokens that it had before, now with the full mask."""

    strategy: MaskFirst

    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice:
        bias, masked = self.strategy.mask(logits, places, clock)
        tokens = torch.tensor([place.request.forced_token(place.position) for place in places])
        sampler, final, shift = self.strategy.sampler, None, None
        if sampler.is_ours and not sampler.is_greedy:
            mask_first = sampler.probabilities(masked, places)
            final = self.strategy.final(sampler.probabilities(logits, places), mask_first, bias)
            shift = (final - mask_first).abs().sum(-1) / 2
        draw = Draw(tokens.to(logits.device), None if final is None else Distribution(final))
        return Choice(draw, tokens, bias, shift=shift)


@dataclass
class Forced:
    """Does all the work of choosing, and then gives each request the token that it must have."""

    strategy: Strategy
    masks: Masks | None

    def __call__(self, logits: Tensor, places: list[Place], clock: Clock) -> Choice:
        choice = self.strategy(logits, places, clock)
        with clock.device("probe"):
            tokens = np.array([place.request.forced_token(place.position) for place in places])
            for place, token in zip(places, tokens.tolist(), strict=True):
                # Drafts can run past the end of the text.
                if token != NO_TOKEN:
                    self._check(place, token)
            draw = choice.draw._replace(tokens=upload(tokens, logits.device))
        return choice._replace(draw=draw, tokens=torch.from_numpy(tokens))

    def _check(self, place: Place, token: int) -> None:
        """Advancing by a masked token can abort the process."""
        spent = place.mask_us
        if self.masks and not self.masks.allows(place, [token])[0]:
            place.error = place.error or (
                f"This grammar engine does not allow token {place.position} of the text that it "
                "was made to follow. Let the variants run freely."
            )
        place.mask_us = spent


def make_strategy(name: str, sampler: Sampler, masks: Masks) -> MaskFirst:
    # Greedy leaves one survivor, the token that sample-first checks.
    truncating = SampleFirst if sampler.is_greedy else TruncateFirst
    strategies = {
        "mask-first": MaskFirst,
        "sample-first": SampleFirst,
        "truncate-first": truncating,
    }
    return strategies[name](sampler, masks)
