"""Makes each round's drafts, and holds them to the target's distribution."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decodescope.spec.groups.speculation import Speculation
from decodescope.worker.device import download, upload
from decodescope.worker.requests.position import ACCEPT, DRAFT, Position
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.sampling.ours import DenseDistribution
from decodescope.worker.sampling.stage import Sampler
from decodescope.worker.sampling.strategies import Selection
from decodescope.worker.speculation.drafter import Drafter
from decodescope.worker.speculation.suffix import SuffixAutomaton


class Drafting(NamedTuple):
    """What a run has prepared for speculation."""

    settings: Speculation
    length: int
    # None where suffix matching drafts alone.
    drafter: Drafter | None
    # The tokens that begin and end a thinking span, if acceptance is relaxed there.
    thinking: tuple[int, int] | None


class Speculator:
    """A draft is accepted when the token chosen at its position equals it.

    That is rejection sampling for a draft that was certain. For one that was sampled, `verify`
    first replaces the chosen token by the outcome of rejection sampling.
    """

    def __init__(self, drafting: Drafting, sampler: Sampler, samples_drafts: bool) -> None:
        self._settings, self._length, self._drafter, self._thinking = drafting
        self._sampler, self._samples_drafts = sampler, samples_drafts
        self._texts: list[SuffixAutomaton] = []
        # What each row's drafts were sampled from, depth by depth.
        self._proposals: list[Tensor] = []
        # The drafts that the requests have yet to be given, depth by depth.
        self._unread: list[Tensor] = []

    def admit(self, request: RunningRequest) -> None:
        self._texts.append(SuffixAutomaton())
        if self._settings.min_ngram:
            self._texts[-1].extend(request.prompt_ids)
        if self._drafter:
            self._drafter.admit(request)

    def release(self, row: int) -> None:
        self._texts[row] = self._texts[-1]
        self._texts.pop()
        if self._drafter:
            self._drafter.release(row)

    def draft(self, requests: list[RunningRequest]) -> None:
        # A round gives one token more than it accepts.
        lengths = [min(self._length, request.room - 1) for request in requests]
        copies = list(map(self._copy, requests, self._texts, lengths))
        self._proposals = []
        for request in requests:
            request.drafts = []
        if self._drafter:
            wanted = max(
                0 if copy else length for copy, length in zip(copies, lengths, strict=True)
            )
            self._drafter.draft(
                requests, wanted, lambda logits: self._pick(logits, requests, wanted)
            )
        for request, copy, length in zip(requests, copies, lengths, strict=True):
            request.drafts_are_copied = bool(copy)
            drafts = copy or request.drafts[:length]
            ends = (
                at + 1 for at, token in enumerate(drafts) if token in request.vocabulary.eos_ids
            )
            request.drafts = drafts[: next(ends, length)]

    def verify(self, logits: Tensor, selection: Selection, positions: list[Position]) -> Selection:
        if not any(position.draft is not None for position in positions):
            return selection
        if self._proposals:
            selection = self._resample(selection, positions)
        if self._thinking and (
            rows := [n for n, position in enumerate(positions) if self._is_thinking(position)]
        ):
            masked = selection.masked.logits if selection.masked else logits
            drafts = upload(
                np.array([position.draft or 0 for position in positions]), logits.device
            )
            close = is_close_enough(
                self._sampler.adjusted(masked, positions), drafts, self._settings
            )
            thinking = upload(np.isin(range(len(positions)), rows), logits.device)
            selection = selection._replace(close_enough=download(close & thinking))
        return selection

    def settle(self, requests: list[RunningRequest], counts: list[int]) -> None:
        if self._drafter:
            self._drafter.settle(requests, counts)

    def _copy(self, request: RunningRequest, text: SuffixAutomaton, length: int) -> list[int]:
        if not (least := self._settings.min_ngram):
            return []
        text.extend(request.tokens_from(len(text.tokens)))
        return text.continuation(length) if text.match_length >= least else []

    def _pick(self, logits: Tensor, requests: list[RunningRequest], length: int) -> Tensor:
        """The drafts stay on the device until the last, unless the sampler must read them."""
        logits, depth = logits.to(self._sampler.device), len(requests[0].drafts) + len(self._unread)
        positions = [Position(request, depth) for request in requests]
        if self._samples_drafts:
            drawn, proposal = self._sampler.draw(logits, positions, DRAFT)
            self._proposals.append(proposal.dense(logits.shape[-1]))
        else:
            drawn = self._sampler.likeliest(logits, positions)
        # Logits that hold NaN give no token, and any will do for a draft.
        self._unread.append(tokens := drawn.clamp_min(0))
        if depth + 1 == length or not self._sampler.is_basic:
            for request, drafts in zip(
                requests, torch.stack(self._unread, 1).tolist(), strict=True
            ):
                request.drafts += drafts
            self._unread = []
        return tokens

    def _resample(self, selection: Selection, positions: list[Position]) -> Selection:
        batch_rows = np.cumsum([position.depth == 0 for position in positions]) - 1
        entries = [
            (row, position.depth, batch_rows[row], position.draft)
            for row, position in enumerate(positions)
            if position.draft is not None and not position.request.drafts_are_copied
        ]
        if not entries:
            return selection
        draw, sampled = selection.draw, [positions[row] for row, *_ in entries]
        assert draw.distribution
        rows, depths, owners, drafts = upload(np.array(entries).T, draw.tokens.device)
        proposal = torch.stack(self._proposals)[depths, owners]
        tokens = rejection_sample(
            draw.distribution.rows(rows).dense(proposal.shape[-1]),
            proposal,
            drafts,
            self._sampler.uniforms(sampled, ACCEPT),
            self._sampler.uniforms(sampled),
        )
        tokens = draw.tokens.index_put((rows,), torch.where(tokens < 0, draw.tokens[rows], tokens))
        return selection._replace(draw=draw._replace(tokens=tokens), tokens=download(tokens))

    def _is_thinking(self, position: Position) -> bool:
        assert self._thinking
        request, (start, _) = position.request, self._thinking
        if position.depth == 0:
            unread = request.tokens_from(request.searched_for_thinking)
            request.searched_for_thinking += len(unread)
            marks = [token for token in unread if token in self._thinking]
            request.is_thinking = marks[-1] == start if marks else request.is_thinking
        marks = [token for token in request.drafts[: position.depth] if token in self._thinking]
        return position.draft is not None and (marks[-1] == start if marks else request.is_thinking)


def rejection_sample(
    target: Tensor, proposal: Tensor, drafts: Tensor, to_accept: Tensor, to_redraw: Tensor
) -> Tensor:
    """Tokens that follow `target`, given drafts that were drawn from `proposal`."""
    wanted, offered = (
        probabilities.gather(-1, drafts[:, None])[:, 0] for probabilities in (target, proposal)
    )
    accepted = to_accept * offered < wanted
    corrections = DenseDistribution((target - proposal).clamp_min_(0)).pick(to_redraw)
    return torch.where(accepted, drafts, corrections)


def is_close_enough(logits: Tensor, drafts: Tensor, settings: Speculation) -> Tensor:
    """The relaxed rule, on probabilities without temperature."""
    probabilities = logits.softmax(-1)
    drafted = probabilities.gather(-1, drafts[:, None])
    among_the_top = (probabilities > drafted).sum(-1) < settings.relaxed_topk
    near_the_top = drafted[:, 0] >= probabilities.amax(-1) - settings.relaxed_delta
    return among_the_top & near_the_top & (drafted[:, 0] > 0)
