"""The largest values of wide rows."""

import torch
from torch import Tensor

_GROUP = 64


def top_indices(values: Tensor, count: int) -> Tensor:
    """As `topk(count).indices`, which on a CPU is slow because it looks at every value."""
    rows, width = values.shape
    groups = width // _GROUP
    if not values.is_cpu or groups < 4 * count:
        return values.topk(count).indices
    # The largest values all lie in the groups with the largest maxima, or in the ragged end.
    whole = groups * _GROUP
    best = values[:, :whole].view(rows, groups, _GROUP).amax(-1).topk(count, sorted=False).indices
    columns = torch.arange(_GROUP).add(best[:, :, None], alpha=_GROUP).view(rows, -1)
    if whole < width:
        columns = torch.cat([columns, torch.arange(whole, width).expand(rows, -1)], -1)
    return columns.gather(-1, values.gather(-1, columns).topk(count).indices)
