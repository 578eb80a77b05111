"""Our sampler, one stage at a time, for a request that has more than the four basic stages.

Each stage works on the candidates that the last one left, and is held to its reference by a test.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from time import perf_counter_ns

import numpy as np

from decodescope.sampling import filters
from decodescope.sampling.chain import active_stages
from decodescope.sampling.dry import dry_penalties, dry_window
from decodescope.sampling.order import full_order
from decodescope.sampling.penalties import penalty_starts
from decodescope.sampling.stages import STAGES, ChainParams, History
from decodescope.worker.kernels import stages as kernels
from decodescope.worker.kernels.rows import Floats, Ints

_ALL = np.empty(0, np.int32)
_LEAST_TEMPERATURE = 1e-30
# For so few candidates, looking for the ones that top-p cannot keep saves nothing.
_FEW = 512


class Candidates:
    """The tokens that are left. With no `ids`, `logits` has the whole vocabulary."""

    def __init__(self, row: Floats) -> None:
        self.ids, self.logits, self.width = _ALL, row, len(row)
        self._is_borrowed = True
        self._peak: float | None = None

    @property
    def peak(self) -> float:
        if self._peak is None:
            self._peak = kernels.peak_of(self.logits)
        return self._peak

    def keep(self, places: Ints) -> None:
        self.ids = self.ids[places] if len(self.ids) else places
        self.replace(self.logits[places])

    def replace(self, logits: Floats) -> None:
        self.logits, self._is_borrowed, self._peak = logits, False, None

    def writable_row(self) -> Floats:
        """With every token at its own id, for a stage to change."""
        row = self.logits.copy() if self._is_borrowed else self.logits
        if len(self.ids):
            row = np.full(self.width, -np.inf, np.float32)
            row[self.ids], self.ids = self.logits, _ALL
        self.replace(row)
        return row

    def weights(self) -> tuple[Floats, float]:
        return kernels.weigh(self.logits, np.float32(self.peak))

    def keep_from(self, floor: float) -> None:
        """The likeliest token always stays."""
        self.keep(kernels.reaching(self.logits, np.float32(min(floor, self.peak))))

    def distribution(self) -> tuple[Ints, Floats, float]:
        """As the fused kernel gives it."""
        if not math.isfinite(self.peak):
            return _ALL, np.empty(0, np.float32), 0.0
        return self.ids, *self.weights()


def run_stages(
    row: Floats,
    params: ChainParams,
    stages: tuple[str, ...],
    history: History,
    times_ns: dict[str, int],
) -> Candidates:
    """Adds each stage's time to `times_ns`. The row is left as it is."""
    left, began = Candidates(row), perf_counter_ns()
    for stage in stages:
        # A row that holds NaN, or nothing to draw, stays so.
        if STAGES[stage].effect == "adjusts" or math.isfinite(left.peak):
            _STAGES[stage](left, params, history)
        ended = perf_counter_ns()
        times_ns[stage], began = times_ns.get(stage, 0) + ended - began, ended
    return left


def adjusted_row(
    row: Floats,
    params: ChainParams,
    history: History,
    order: tuple[str, ...] = full_order(None),
    times_ns: dict[str, int] | None = None,
) -> Floats:
    """After logit bias, the penalties and DRY alone."""
    stages = active_stages(params._replace(temperature=1), order)
    adjusting = tuple(stage for stage in stages if STAGES[stage].effect == "adjusts")
    return run_stages(row, params, adjusting, history, {} if times_ns is None else times_ns).logits


def _logit_bias(left: Candidates, params: ChainParams, history: History) -> None:
    np.add.at(left.writable_row(), *_biases(params.logit_bias, left.width))


@lru_cache(8)
def _biases(pairs: tuple[tuple[int, float], ...], width: int) -> tuple[Ints, Floats]:
    inside = np.array([pair for pair in pairs if pair[0] < width]).reshape(-1, 2)
    return inside[:, 0].astype(np.int32), inside[:, 1].astype(np.float32)


def _penalties(left: Candidates, params: ChainParams, history: History) -> None:
    kernels.penalise(
        left.writable_row(),
        np.asarray(history.tokens, np.int64),
        *penalty_starts(params, history),
        params.repetition_penalty,
        params.presence_penalty,
        params.frequency_penalty,
    )


def _dry(left: Candidates, params: ChainParams, history: History) -> None:
    window = np.asarray(dry_window(params, history), np.int64)
    tokens, lengths = kernels.repeats(window, params.dry_allowed_length)
    if not len(tokens):
        return
    longest_last = lengths.argsort()
    repeats = dict(zip(tokens[longest_last].tolist(), lengths[longest_last].tolist(), strict=True))
    for token, penalty in dry_penalties(repeats, params, history).items():
        if token < left.width:
            left.writable_row()[token] -= penalty


def _top_n_sigma(left: Candidates, params: ChainParams, history: History) -> None:
    sigma = kernels.deviation(left.logits, np.float32(left.peak))
    left.keep_from(left.peak - params.top_n_sigma * sigma)


def _top_k(left: Candidates, params: ChainParams, history: History) -> None:
    if params.top_k < len(left.logits):
        left.keep(kernels.top(left.logits, params.top_k))


def _top_p(left: Candidates, params: ChainParams, history: History) -> None:
    weights, total = left.weights()
    if len(left.logits) > _FEW:
        # All the tokens below this together hold less than top-p may drop.
        left.keep_from(left.peak + math.log((1 - params.top_p) * total / len(weights)))
        weights, _ = left.weights()
    left.keep(kernels.nucleus(left.logits, weights, params.top_p * total))


def _min_p(left: Candidates, params: ChainParams, history: History) -> None:
    left.keep_from(left.peak + math.log(params.min_p))


def _typical_p(left: Candidates, params: ChainParams, history: History) -> None:
    weights, total = left.weights()
    scores = kernels.typicality(left.logits, weights, total, np.float32(left.peak))
    left.keep(kernels.nucleus(scores, weights, params.typical_p * total))


def _xtc(left: Candidates, params: ChainParams, history: History) -> None:
    if not filters.xtc_acts(params, history):
        return
    weights, total = left.weights()
    reaching = np.count_nonzero((weights >= params.xtc_threshold * total) & (left.logits > -np.inf))
    if reaching > 1:
        removed = kernels.top(left.logits, int(reaching) - 1)
        logits = left.logits.copy()
        logits[removed] = -np.inf
        left.replace(logits)
        left.keep_from(-np.inf)


def _temperature(left: Candidates, params: ChainParams, history: History) -> None:
    if params.temperature == 0:
        left.keep(kernels.top(left.logits, 1))
        return
    with np.errstate(over="ignore"):
        left.replace(left.logits / np.float32(max(params.temperature, _LEAST_TEMPERATURE)))


def _mirostat(left: Candidates, params: ChainParams, history: History) -> None:
    mu = filters.mirostat_mu(params, history)
    if params.mirostat == 2:
        left.keep_from(left.peak + math.log(left.weights()[1]) - mu * math.log(2))
        return
    ranked = left.logits[kernels.top(left.logits, filters.ZIPF_TOKENS)].astype(float)
    left.keep(kernels.top(left.logits, filters.zipf_count(ranked, mu, left.width)))


_STAGES: dict[str, Callable[[Candidates, ChainParams, History], None]] = {
    "logit_bias": _logit_bias,
    "penalties": _penalties,
    "dry": _dry,
    "top_n_sigma": _top_n_sigma,
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
    "typical_p": _typical_p,
    "xtc": _xtc,
    "temperature": _temperature,
    "mirostat": _mirostat,
}
