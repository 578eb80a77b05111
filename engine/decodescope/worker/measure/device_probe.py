"""The probe on a GPU."""

import math

import numpy as np
import torch
from torch import Tensor

from decodescope.session.records import CANDIDATES, HISTOGRAM_BINS, Rows, make_rows
from decodescope.worker.device import download
from decodescope.worker.kernels.probe import BINS_PER_NAT
from decodescope.worker.sampling.strategies import Selection

_LISTED = CANDIDATES[1]


class DeviceProbe:
    """Reduces on the device, so that only a few numbers a row come back, and nothing waits."""

    def __init__(self, logits: Tensor, selection: Selection) -> None:
        draw = selection.draw
        bias = torch.where(selection.masked.allowed, 0.0, -math.inf) if selection.masked else None
        chosen = draw.tokens.clamp_min(0)[:, None]
        logprobs = logits.log_softmax(-1)
        masked = logprobs if bias is None else logprobs + bias
        by_model = logprobs.topk(_LISTED).indices
        by_grammar = by_model if bias is None else masked.topk(_LISTED).indices
        final = draw.distribution.dense(logits.shape[-1]) if draw.distribution else None
        by_sampler = (
            by_grammar if final is None or draw.keeps_order else final.topk(_LISTED).indices
        )
        ids = torch.cat([chosen, by_model, by_grammar, by_sampler], -1)

        # NaN would index outside the histogram, and 0 * -inf would be NaN.
        finite = logprobs.nan_to_num(nan=-1e4, neginf=-1e4)
        entropy = torch.linalg.vecdot(logprobs.exp(), finite)
        bins = finite.mul_(BINS_PER_NAT).add_(HISTOGRAM_BINS).clamp_(0, HISTOGRAM_BINS - 1)
        if bias is not None:
            # Masked tokens are counted in a second set of bins.
            bins.floor_().sub_(bias.clamp_min(-HISTOGRAM_BINS))
        reduced = {
            "ids": ids,
            "logprobs": logprobs.gather(-1, ids),
            "entropy": entropy,
            "likelier": (logits > logits.gather(-1, chosen)).sum(-1),
            "counts": _count(bins, 2 * HISTOGRAM_BINS),
        }
        if bias is not None:
            reduced["bias"] = bias.gather(-1, ids)
            reduced["among_allowed"] = masked.log_softmax(-1).gather(-1, by_grammar[:, :1])
        if final is not None:
            reduced["final"] = final.gather(-1, ids)
            reduced["kept"] = final.sign().sum(-1)
        if selection.shift is not None:
            reduced["shift"] = selection.shift
        self._reduced = {name: download(values) for name, values in reduced.items()}

    def rows(self, served: list[int]) -> Rows:
        """Once the device has finished. A row that got no token may hold NaN."""
        reduced = {name: values.numpy() for name, values in self._reduced.items()}
        if len(served) < len(reduced["ids"]):
            reduced = {name: values[served] for name, values in reduced.items()}
        ids, logprobs = reduced["ids"], reduced["logprobs"]
        count, lists = len(ids), (len(ids), *CANDIDATES)
        final = reduced["final"] if "final" in reduced else ids == ids[:, :1]
        allowed = reduced["counts"][:, :HISTOGRAM_BINS]
        allowed_logprob, masked_best = np.zeros(count), False
        if "bias" in reduced:
            masked_best = reduced["bias"][:, 1] != 0
            # The best allowed token's probability, over its probability among the allowed.
            best = logprobs[:, 1 + _LISTED]
            allowed_logprob = np.minimum(best - reduced["among_allowed"][:, 0], 0)
        return {
            "probes": make_rows(
                "probes",
                count,
                logprob=logprobs[:, 0],
                final_probability=final[:, 0],
                rank=reduced["likelier"] + 1,
                entropy=reduced["entropy"] / -math.log(2),
                allowed_count=allowed.sum(-1),
                allowed_logprob=allowed_logprob,
                wanted_id=np.where(masked_best, ids[:, 1], -1),
                best_logprob=logprobs[:, 1],
                best_allowed_logprob=logprobs[:, 1 + _LISTED],
                kept_count=reduced.get("kept", 1),
                shift=reduced.get("shift", 0),
                full_mask_ms=math.nan,
            ),
            "distributions": make_rows(
                "distributions",
                count,
                candidate_id=ids[:, 1:].reshape(lists),
                candidate_logprob=logprobs[:, 1:].reshape(lists),
                candidate_allowed=reduced["bias"][:, 1:].reshape(lists) == 0
                if "bias" in reduced
                else 1,
                candidate_final_probability=final[:, 1:].reshape(lists),
                histogram=allowed + reduced["counts"][:, HISTOGRAM_BINS:],
                allowed_histogram=allowed,
            ),
        }


def _count(bins: Tensor, bin_count: int) -> Tensor:
    # `bincount` would wait for the device.
    counts = torch.zeros(len(bins), bin_count, dtype=torch.int32, device=bins.device)
    return counts.scatter_add_(-1, bins.long(), counts.new_ones(1, 1).expand_as(bins))
