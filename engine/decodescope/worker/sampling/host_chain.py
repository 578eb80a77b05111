"""Our sampler, one stage at a time, for a request that has more than the four basic stages.

Each stage works on the candidates that the last one left, and is held to its reference by a test.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from time import thread_time_ns

import numpy as np

from decodescope.sampling import filters
from decodescope.sampling.penalties import dry_penalties, dry_window, penalty_starts
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.sampling.stages import STAGES, ChainParams, History, active_stages
from decodescope.worker.kernels import sampler as fused
from decodescope.worker.kernels import stages as kernels
from decodescope.worker.kernels.rows import Floats, Ints
from decodescope.worker.sampling.ours import kernel_settings

_ALL = np.empty(0, np.int32)
_LEAST_TEMPERATURE = 1e-30


class Candidates:
    """The tokens that are left. With no `ids`, `logits` has the whole vocabulary."""

    def __init__(self, row: Floats) -> None:
        self.ids, self.logits, self.width = _ALL, row, len(row)
        self._is_borrowed = True
        self._survey: tuple[Ints, float] | None = None

    def survey(self) -> tuple[Ints, float]:
        """One pass over the logits, which serves until they change."""
        if self._survey is None:
            self._survey = kernels.survey(self.logits)
        return self._survey

    @property
    def peak(self) -> float:
        return self.survey()[1]

    def likeliest(self, count: int) -> Ints:
        return kernels.top(self.logits, self.survey()[0], count)

    def keep(self, places: Ints) -> None:
        self.ids, self.logits, self._survey = kernels.gather(self.ids, self.logits, places)
        self._is_borrowed = False

    def replace(self, logits: Floats, survey: tuple[Ints, float] | None = None) -> None:
        self.logits, self._is_borrowed, self._survey = logits, False, survey

    def writable_row(self) -> Floats:
        """With every token at its own id, for a stage to change."""
        row = self.logits.copy() if self._is_borrowed else self.logits
        if len(self.ids):
            row = np.full(self.width, -np.inf, np.float32)
            row[self.ids], self.ids = self.logits, _ALL
        self.replace(row)
        return row

    def weights(self) -> tuple[Floats, float]:
        return kernels.weigh(self.logits, self.peak)

    def keep_from(self, floor: float) -> None:
        """The likeliest token always stays."""
        if floor > self.peak:
            self.keep(self.likeliest(1))
        else:
            self.keep(kernels.reaching(self.logits, self.survey()[0], floor))

    def distribution(self) -> tuple[Ints, Floats, float]:
        """As the fused kernel gives it."""
        if not math.isfinite(self.peak):
            return _ALL, np.empty(0, np.float32), 0.0
        return self.ids, *self.weights()


def distribution(
    row: Floats,
    params: ChainParams,
    stages: tuple[str, ...],
    history: History,
    times_ns: dict[str, int],
) -> tuple[Ints, Floats, float]:
    """The ids that are left, their weights and their total."""
    one_by_one, settings = _plan(params.basic, stages)
    left = run_stages(row, params, one_by_one, history, times_ns)
    return fused.distribution(left.logits, settings) if settings else left.distribution()


@lru_cache(256)
def _plan(
    params: SamplingParams, stages: tuple[str, ...]
) -> tuple[tuple[str, ...], fused.Settings | None]:
    """Where only basic stages follow the adjusting ones, the fused kernel runs them."""
    adjusting = tuple(takewhile(lambda stage: STAGES[stage].effect == "adjusts", stages))
    rest = stages[len(adjusting) :]
    if not set(rest) <= set(SAMPLER_STAGES):
        return stages, None
    return adjusting, kernel_settings(params, tuple(dict.fromkeys(rest + SAMPLER_STAGES)))


def run_stages(
    row: Floats,
    params: ChainParams,
    stages: tuple[str, ...],
    history: History,
    times_ns: dict[str, int],
) -> Candidates:
    """Adds each stage's CPU time, which leaves out stalls, to `times_ns`. The row is only read."""
    left, began = Candidates(row), thread_time_ns()
    for stage in stages:
        # A row that holds NaN, or nothing to draw, stays so.
        if STAGES[stage].effect == "adjusts" or math.isfinite(left.peak):
            _STAGES[stage](left, params, history)
        ended = thread_time_ns()
        times_ns[stage], began = times_ns.get(stage, 0) + ended - began, ended
    return left


def adjusted_row(
    row: Floats,
    params: ChainParams,
    history: History,
    order: tuple[str, ...],
    times_ns: dict[str, int],
) -> Floats:
    """After logit bias, the penalties and DRY alone."""
    stages = active_stages(params._replace(temperature=1), order)
    adjusting = tuple(stage for stage in stages if STAGES[stage].effect == "adjusts")
    return run_stages(row, params, adjusting, history, times_ns).logits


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
    repeats: dict[int, int] = {}
    for token, length in zip(tokens.tolist(), lengths.tolist(), strict=True):
        repeats[token] = max(length, repeats.get(token, 0))
    for token, penalty in dry_penalties(repeats, params, history).items():
        if token < left.width:
            left.writable_row()[token] -= penalty


def _top_n_sigma(left: Candidates, params: ChainParams, history: History) -> None:
    sigma = kernels.deviation(left.logits, left.peak)
    left.keep_from(left.peak - params.top_n_sigma * sigma)


def _top_k(left: Candidates, params: ChainParams, history: History) -> None:
    if params.top_k < len(left.logits):
        left.keep(left.likeliest(params.top_k))


def _top_p(left: Candidates, params: ChainParams, history: History) -> None:
    alone = kernel_settings(SamplingParams(top_p=params.top_p), SAMPLER_STAGES)
    left.keep(fused.distribution(left.logits, alone)[0])


def _min_p(left: Candidates, params: ChainParams, history: History) -> None:
    left.keep_from(left.peak + math.log(params.min_p))


def _typical_p(left: Candidates, params: ChainParams, history: History) -> None:
    left.keep(kernels.typical(left.logits, left.peak, params.typical_p))


def _xtc(left: Candidates, params: ChainParams, history: History) -> None:
    if not filters.xtc_acts(params, history):
        return
    weights, total = left.weights()
    reaching = np.count_nonzero((weights >= params.xtc_threshold * total) & (left.logits > -np.inf))
    if reaching > 1:
        removed = left.likeliest(int(reaching) - 1)
        logits = left.logits.copy()
        logits[removed] = -np.inf
        left.replace(logits)
        left.keep_from(-np.inf)


def _temperature(left: Candidates, params: ChainParams, history: History) -> None:
    if params.temperature == 0:
        left.keep(left.likeliest(1))
    else:
        left.replace(*kernels.divide(left.logits, max(params.temperature, _LEAST_TEMPERATURE)))


def _mirostat(left: Candidates, params: ChainParams, history: History) -> None:
    mu = filters.mirostat_mu(params, history)
    if params.mirostat == 2:
        left.keep_from(left.peak + math.log(left.weights()[1]) - mu * math.log(2))
        return
    ranked = left.logits[left.likeliest(filters.ZIPF_TOKENS)].astype(float)
    left.keep(left.likeliest(filters.zipf_count(ranked, mu, left.width)))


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
