"""The probe as one launch, which writes its few numbers straight to the host's memory.

Each row gets a program for each list of candidates: by the model's logits, by the masked ones, and
by the sampler's probabilities. A few more share the histogram.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from decodescope.session.records import CANDIDATES, HISTOGRAM_BINS, Rows, make_rows, partial_rows
from decodescope.worker.gpu_kernels.rows import (
    BELOW_ALL,
    LOWEST,
    MOST_TILES,
    UNDERFLOW,
    id_in,
    is_usable,
    key_in,
    lane_ranks,
    rank_of,
    read,
    tiling,
    value_of,
    weight_of,
)
from decodescope.worker.kernels.probe import BINS_PER_NAT

_LISTS, _LISTED = map(tl.constexpr, CANDIDATES)
_HISTOGRAM_PARTS = tl.constexpr(4)
_BINS, _BINS_PER_NAT = tl.constexpr(HISTOGRAM_BINS), tl.constexpr(BINS_PER_NAT)
# A program writes `2 * _BINS` numbers. A list's are in these fields, of `_FIELD` numbers each. In
# all but the last, the chosen token follows the candidates.
_FIELD = tl.constexpr(16)
_IDS, _LOGITS, _ALLOWED, _FINAL, _SUMS = map(tl.constexpr, range(0, 5 * _FIELD.value, _FIELD.value))


def launch(
    logits: Tensor,
    tokens: Tensor,
    masked: tuple[Tensor, Tensor] | None,
    final: Tensor | None,
) -> Tensor:
    """`masked` is what `apply_masks` gave. The result is there once the device has finished."""
    logits, (rows, width) = logits.contiguous(), logits.shape
    programs = _LISTS.value + _HISTOGRAM_PARTS.value
    output = torch.empty(rows, programs, 2 * HISTOGRAM_BINS, dtype=torch.float32, pin_memory=True)
    # Stand-ins of the right types spare each set-up a kernel of its own. They are not read.
    allowed, masked_logits = masked or (logits.view(torch.bool), logits)
    _probe[rows, programs](
        logits,
        masked_logits,
        logits if final is None else final.contiguous(),
        allowed,
        tokens.contiguous(),
        output,
        width,
        int(masked is not None),
        int(final is not None),
        **tiling(width),
    )
    return output


def rows_from(output: Tensor, served: list[int]) -> Rows:
    """For these rows of the batch, which got tokens."""
    numbers = output.numpy()[served]
    # A token can be forced on logits that hold NaN. They have no weight, and get no figures.
    usable = (numbers[:, :2, _SUMS.value] > 0).all(-1)
    rows = _figures(numbers[usable])
    if usable.all():
        return rows
    blank = {table: partial_rows(table, len(served)) for table in rows}
    for table, values in rows.items():
        blank[table][usable] = values
    return blank


def _figures(numbers: NDArray[np.float32]) -> Rows:
    count, listed = len(numbers), _LISTED.value
    ids, logits, allowed, final, sums = (
        numbers[:, : _LISTS.value, start.value : start.value + _FIELD.value].astype(float)
        for start in (_IDS, _LOGITS, _ALLOWED, _FINAL, _SUMS)
    )
    (whole, weighted, likelier), (among_allowed, _, _), (_, _, kept) = sums[..., :3].transpose(
        1, 2, 0
    )
    log_whole = np.log(whole)
    logprobs = logits[:, :, : listed + 1] - (logits[:, 0, 0] + log_whole)[:, None, None]
    histograms = numbers[:, _LISTS.value :].sum(1).reshape(count, 2, HISTOGRAM_BINS)
    return {
        "probes": make_rows(
            "probes",
            count,
            logprob=logprobs[:, 0, listed],
            final_probability=final[:, 0, listed],
            rank=likelier + 1,
            entropy=(log_whole - weighted / whole) / math.log(2),
            allowed_count=histograms[:, 0].sum(-1),
            allowed_logprob=np.minimum(logprobs[:, 1, 0] + np.log(among_allowed), 0),
            wanted_id=np.where(allowed[:, 0, 0], -1, ids[:, 0, 0]),
            best_logprob=logprobs[:, 0, 0],
            best_allowed_logprob=logprobs[:, 1, 0],
            kept_count=kept,
            shift=0,
            full_mask_ms=math.nan,
        ),
        "distributions": make_rows(
            "distributions",
            count,
            candidate_id=ids[:, :, :listed],
            candidate_logprob=logprobs[:, :, :listed],
            candidate_allowed=allowed[:, :, :listed],
            candidate_final_probability=final[:, :, :listed],
            histogram=histograms.sum(1),
            allowed_histogram=histograms[:, 0],
        ),
    }


@triton.jit(do_not_specialize=["has_mask", "has_final"], do_not_specialize_on_alignment=["tokens"])
def _probe(
    logits: tl.tensor,
    masked: tl.tensor,
    final: tl.tensor,
    allowed: tl.tensor,
    tokens: tl.tensor,
    output: tl.tensor,
    width: tl.tensor,
    has_mask: tl.tensor,
    has_final: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index, program = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += index * width
    allowed += index * width
    final += index * width
    output += (index * (_LISTS + _HISTOGRAM_PARTS) + program) * 2 * _BINS
    chosen = tl.load(tokens + index).to(tl.int32)
    if chosen < 0:
        return
    # The tokens above this are counted: those likelier than the chosen one, or those kept.
    row, bar, least_key = logits, tl.load(logits + chosen), LOWEST + 1
    if program == 1:
        row = masked + index * width
    if (program == 2) & (has_final != 0):
        row, bar, least_key = final, 0.0, 1
    ranks = lane_ranks(row, width, TILE)
    top_key = key_in(tl.max(ranks))
    top = value_of(top_key)
    whole, weighted, above = _sums(row, width, top, bar, TILE)
    if program >= _LISTS:
        if is_usable(top_key):
            offset = -tl.log(whole).to(tl.float32) * _BINS_PER_NAT + _BINS
            counts = _histogram(row, allowed, has_mask, width, program - _LISTS, top, offset, TILE)
            tl.store(output + tl.arange(0, 2 * _BINS), counts.to(tl.float32))
        return

    slots = tl.arange(0, _FIELD)
    ids = tl.zeros([_FIELD], tl.int32) + chosen
    # Without a distribution, the sampler was certain of its token.
    if (program == 2) & (has_final == 0):
        above = tl.full([], 1, tl.int32)
    else:
        ids = _likeliest(row, width, ranks, least_key, ids, TILE)
    flags = tl.load(allowed + ids, mask=ids < width * has_mask, other=1)
    chances = tl.load(final + ids, mask=ids < width * has_final, other=0.0)
    chances = tl.where(ids == chosen, chances + (1 - has_final), chances)
    sums = tl.where(slots == 0, whole, tl.where(slots == 1, weighted, above.to(tl.float64)))
    tl.store(output + _IDS + slots, ids.to(tl.float32))
    tl.store(output + _LOGITS + slots, tl.load(logits + ids))
    tl.store(output + _ALLOWED + slots, flags.to(tl.float32))
    tl.store(output + _FINAL + slots, chances)
    tl.store(output + _SUMS + slots, sums.to(tl.float32))


@triton.jit
def _sums(
    row: tl.tensor, width: tl.tensor, top: tl.tensor, bar: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Sums the weights, each weight times its logarithm, and the tokens above the bar."""
    lanes, above = tl.arange(0, TILE), tl.zeros([TILE], tl.int32)
    whole, weighted = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in tl.range(0, width, TILE, loop_unroll_factor=2):
        values = read(row, start + lanes, width)
        weights = weight_of(values, top, 1.0)
        whole += weights
        weighted += weights * tl.maximum(values - top, UNDERFLOW)
        above += (values > bar).to(tl.int32)
    return tl.sum(whole.to(tl.float64)), tl.sum(weighted.to(tl.float64)), tl.sum(above)


@triton.jit
def _likeliest(
    row: tl.tensor,
    width: tl.tensor,
    ranks: tl.tensor,
    least_key: tl.tensor,
    ids: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Takes the best of the lanes, and lets that lane's next best take its place."""
    lanes, slots, tiles = tl.arange(0, TILE), tl.arange(0, _FIELD), tl.arange(0, MOST_TILES)
    best, slot = tl.max(ranks), 0
    while (slot < _LISTED) & (key_in(best) >= least_key):
        # A short list is padded with its last token.
        ids = tl.where((slots >= slot) & (slots < _LISTED), id_in(best), ids)
        lane = id_in(best) % TILE
        column = rank_of(read(row, lane + tiles * TILE, width), lane + tiles * TILE)
        ranks = tl.where(lanes == lane, tl.max(tl.where(column < best, column, BELOW_ALL)), ranks)
        best, slot = tl.max(ranks), slot + 1
    return ids


@triton.jit
def _histogram(
    row: tl.tensor,
    allowed: tl.tensor,
    has_mask: tl.tensor,
    width: tl.tensor,
    part: tl.tensor,
    top: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Counts this part's tiles: the allowed tokens' bins, and then the masked ones'."""
    lanes, counts = tl.arange(0, TILE), tl.zeros([2 * _BINS], tl.int32)
    for start in range(part * TILE, width, _HISTOGRAM_PARTS * TILE):
        ids = start + lanes
        places = (read(row, ids, width) - top) * _BINS_PER_NAT + offset
        bins = tl.minimum(tl.maximum(places, 0.0).to(tl.int32), _BINS - 1)
        flags = tl.load(allowed + ids, mask=ids < width * has_mask, other=1)
        counts += tl.histogram(bins + tl.where(flags != 0, 0, _BINS), 2 * _BINS, mask=ids < width)
    return counts
