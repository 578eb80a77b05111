"""The rules by which a draft is accepted. Tensors have one row a draft."""

import torch
from torch import Tensor

from decodescope.spec.groups.speculation import Speculation
from decodescope.worker.sampling.ours import DenseDistribution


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
