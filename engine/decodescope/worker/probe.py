"""What the profiler itself computes about each token's distribution."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.records import CANDIDATES, HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope.worker.sampler import Draw

_BINS_PER_NAT = HISTOGRAM_BINS / (-HISTOGRAM_FLOOR * math.log(10))


def probe(logits: Tensor, bias: Tensor | None, draw: Draw) -> dict[str, NDArray[Any]]:
    """Columns of the `tokens` and `distributions` tables, one row for each row of `logits`.

    `bias` is the grammar's mask: 0 where a token is allowed, -inf elsewhere.
    """
    chosen = draw.tokens[:, None]
    logprobs = logits.log_softmax(-1)
    final = draw.probabilities
    if final is None:
        final = torch.zeros_like(logits).scatter_(-1, chosen, 1)

    model_top = logits.topk(CANDIDATES[1]).indices
    if bias is None:
        allowed = torch.ones_like(logits, dtype=torch.bool)
        allowed_logprob = torch.zeros_like(logits[:, 0])
        grammar_top = model_top
    else:
        allowed = bias == 0
        masked = logprobs + bias
        allowed_logprob = masked.logsumexp(-1).clamp_max(0)
        grammar_top = masked.topk(CANDIDATES[1]).indices
    candidates = torch.cat([model_top, grammar_top, final.topk(CANDIDATES[1]).indices], dim=-1)

    def of_candidates(values: Tensor) -> Tensor:
        return values.gather(-1, candidates).view(-1, *CANDIDATES)

    bins = (logprobs * _BINS_PER_NAT + HISTOGRAM_BINS).clamp_(0, HISTOGRAM_BINS - 1).long()
    allowed_histogram = _count(bins, allowed)
    # The clamp keeps 0 * -inf from being NaN.
    entropy = -(logprobs.exp() * logprobs.clamp_min(-1e4)).sum(-1) / math.log(2)
    columns = {
        "logprob": logprobs.gather(-1, chosen)[:, 0],
        "final_probability": final.gather(-1, chosen)[:, 0],
        "rank": (logits > logits.gather(-1, chosen)).count_nonzero(-1) + 1,
        "entropy": entropy,
        "allowed_count": allowed_histogram.sum(-1),
        "allowed_logprob": allowed_logprob,
        "kept_count": final.count_nonzero(-1),
        "candidate_id": candidates.view(-1, *CANDIDATES),
        "candidate_logprob": of_candidates(logprobs),
        "candidate_allowed": of_candidates(allowed),
        "candidate_final_probability": of_candidates(final),
        "histogram": allowed_histogram if bias is None else _count(bins, torch.ones_like(allowed)),
        "allowed_histogram": allowed_histogram,
    }
    return {name: values.cpu().numpy() for name, values in columns.items()}


def _count(bins: Tensor, counted: Tensor) -> Tensor:
    counts = torch.zeros(len(bins), HISTOGRAM_BINS, dtype=torch.int32, device=bins.device)
    return counts.scatter_add_(-1, bins, counted.int())
