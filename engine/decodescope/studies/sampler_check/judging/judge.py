"""Judges one row's counts against the reference."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.reference import ranking, rounding, stage_counts, weights
from decodescope.sampling.samplers import SamplerRule, SamplingParams
from decodescope.studies.sampler_check.contract import (
    Checkpoint,
    Deviation,
    DrawHistogram,
    RowResult,
)
from decodescope.studies.sampler_check.judging import noise

# For a whole run. The promise is 1 in 1,000, with the checks of independence and a margin for
# chi-square's approximation.
CHECK_FALSE_ALARM_RATE = 5e-4
_TESTS = 4
_NAMED = 5
_PLOTTED = 100
_MIN_FOR_RELATIVE = 50


class Judge:
    """Tokens are sure to be valid, open, or outside.

    Ties and rounding at a cut-off leave some tokens open. They are judged together, by whether a
    right sampler could give them their share, and singly only for being over-drawn.
    """

    def __init__(
        self,
        logits: NDArray[np.float32],
        params: SamplingParams,
        rule: SamplerRule,
        row_count: int,
        extra: int = 0,
    ) -> None:
        """`extra` supposes that so many more tokens are kept than should be."""
        self._params = params
        self._chance = CHECK_FALSE_ALARM_RATE / (_TESTS * row_count)
        order, ranked = ranking(logits)
        fewest, most = (
            min(stage_counts(ranked, params, rule, slack).values()) for slack in (-1, 1)
        )
        if most < len(order):
            fewest, most = max(1, fewest + extra), max(1, most + extra)
        self._sure = fewest
        if fewest < len(order) and ranked[fewest - 1] - ranked[fewest] <= (
            near := rounding(ranked, fewest)
        ):
            self._sure = int(np.count_nonzero(ranked > ranked[fewest] + near))
            most = max(most, int(np.count_nonzero(ranked >= ranked[fewest] - near)))
        self.valid = order[:most]
        self._weights = weights(ranked[:most], params.temperature)
        self._least_total = self._weights[:fewest].sum()
        allowed = min(most, min(stage_counts(ranked, params, rule, 1).values()) + max(0, extra))
        self._most_total = max(self._least_total, self._weights[:allowed].sum())

    def tvd(self, counts: NDArray[Any]) -> Checkpoint:
        observed, expected = self._pooled(counts)
        draws = int(counts.sum())
        distance = (np.abs(observed / draws - expected).sum() + 1 - observed.sum() / draws) / 2
        limit = noise.tvd_limit(expected, draws, self._chance)
        return Checkpoint(draws=draws, tvd=min(1, max(0, distance)), tvd_limit=limit)

    def row(self, name: str, counts: NDArray[Any], max_tvd: float | None = None) -> RowResult:
        distance, (observed, expected) = self.tvd(counts), self._pooled(counts)
        draws, outside = distance.draws, int(distance.draws - observed.sum())
        means = expected * observed.sum()
        fine = noise.fine_bins(means)
        fit = min(
            noise.chi_square_p(observed, means, bins) for bins in (fine, noise.coarse_bins(means))
        )
        valid, each = counts[self.valid], self._each(counts)
        high, low = self._token_chances(valid, each, draws)
        by_token = 2 * len(valid) * min(high.min(), low.min())
        # Greedy may take any one of the tokens that tie, but must take it every time.
        wavers = self._params.temperature == 0 and np.count_nonzero(valid) > 1
        failures = {
            "support": outside > 0,
            "tvd": distance.tvd > distance.tvd_limit,
            "fit": fit < self._chance,
            "token": by_token < self._chance,
            "repeat": wavers,
            "max_tvd": max_tvd is not None and distance.tvd > max_tvd,
        }
        everywhere = np.zeros(len(counts))
        everywhere[self.valid] = each
        errors = counts / draws - everywhere
        # As in the TVD, open tokens have an error only together.
        errors[self.valid[self._sure :]] = 0
        well_known = everywhere * draws >= _MIN_FOR_RELATIVE
        strays = self._strays(counts) if outside else self.valid[:0]

        def named(first: NDArray[np.intp], chances: NDArray[np.float64]) -> list[Deviation]:
            if not any(failures.values()):
                return []
            clear = np.argsort(chances)[: np.count_nonzero(chances < 0.001)]
            tokens = [*first, *self.valid[clear]][:_NAMED]
            return [
                Deviation(
                    token_id=int(token), expected=everywhere[token], observed=counts[token] / draws
                )
                for token in tokens
            ]

        return RowResult(
            name=name,
            **self._params._asdict(),
            **distance.model_dump(),
            valid_tokens=len(self.valid),
            outside_support=outside,
            p_value=0 if outside or wavers else min(1, 3 * min(fit, by_token)),
            max_absolute_error=np.abs(errors).max(),
            max_relative_error=np.abs(errors[well_known] / everywhere[well_known]).max()
            if well_known.any()
            else None,
            detectable_tvd=noise.detectable_tvd(len(fine), len(expected), draws, self._chance),
            failures=[check for check, failed in failures.items() if failed],
            over_drawn=named(strays, high),
            under_drawn=named(strays[:0], low),
        )

    def chi_square(self, counts: NDArray[Any]) -> tuple[float, int]:
        """The statistic over the valid tokens in fine bins, with its degrees of freedom."""
        observed, expected = self._pooled(counts)
        means = expected * observed.sum()
        bins = noise.fine_bins(means)
        if len(bins) < 2:
            return 0, 0
        observed, means = np.add.reduceat(observed, bins), np.add.reduceat(means, bins)
        return float(((observed - means) ** 2 / means).sum()), len(bins) - 1

    def probabilities(self, width: int) -> NDArray[np.float64] | None:
        """One for every token. None if some are open."""
        if self._sure < len(self.valid):
            return None
        everywhere = np.zeros(width)
        everywhere[self.valid] = self._weights / self._weights.sum()
        return everywhere

    def draws_to_detect(self, tvd: float) -> int:
        """Enough even if each valid token has a bin of its own."""
        count, many = len(self.valid), 10**9
        at_many = noise.detectable_tvd(count, count, many, self._chance)
        return math.ceil(many * (at_many / tvd) ** (2 if count > 1 else 1)) + 1

    def histogram(self, counts: NDArray[Any]) -> DrawHistogram:
        """The likeliest valid tokens, and then the most drawn of those outside."""
        draws, shown = int(counts.sum()), self.valid[:_PLOTTED]
        strays = self._strays(counts)
        expected = self._each(counts)[:_PLOTTED]
        chance = self._chance / (2 * len(self.valid))
        low, high = noise.band(expected, draws, chance)
        low[self._sure :] = 0
        high[self._sure :] = noise.band(self._caps()[:_PLOTTED], draws, chance)[1][self._sure :]
        columns = {"expected": expected, "low": low, "high": high}
        return DrawHistogram(
            token_ids=[*shown.tolist(), *strays.tolist()],
            observed=(counts[[*shown, *strays]] / draws).tolist(),
            **{name: [*values.tolist(), *[0.0] * len(strays)] for name, values in columns.items()},
        )

    def _strays(self, counts: NDArray[Any]) -> NDArray[np.intp]:
        """The few most drawn of the tokens that are not valid."""
        strays = np.setdiff1d(np.flatnonzero(counts), self.valid)
        return np.asarray(strays[np.argsort(-counts[strays])[:_NAMED]])

    def _pooled(self, counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Counts and probabilities of each sure token, and then of the open ones together."""
        valid, sure = counts[self.valid].astype(np.int64), self._weights[: self._sure]
        if self._sure == len(valid):
            return valid, sure / sure.sum()
        drawn = valid[self._sure :].sum()
        bounds = (1 - sure.sum() / total for total in (self._least_total, self._most_total))
        share = float(np.clip(drawn / max(valid.sum(), 1), *bounds))
        expected = sure * (1 - share) / sure.sum() if self._sure else sure
        return np.append(valid[: self._sure], drawn), np.append(expected, share)

    def _caps(self) -> NDArray[np.float64]:
        return np.asarray(np.minimum(self._weights / self._least_total, 1))

    def _each(self, counts: NDArray[Any]) -> NDArray[np.float64]:
        """Each valid token's probability. The open ones split theirs as they were drawn."""
        expected, drawn = self._pooled(counts)[1], counts[self.valid[self._sure :]]
        split = drawn if drawn.any() else self._weights[self._sure :] + 1e-300
        opened = np.minimum(expected[-1] * split / (split.sum() or 1), self._caps()[self._sure :])
        return np.concatenate([expected[: self._sure], opened])

    def _token_chances(
        self, valid: NDArray[Any], each: NDArray[np.float64], draws: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """How likely a right sampler is to draw each token so often, and so seldom."""
        most = np.concatenate([each[: self._sure], self._caps()[self._sure :]])
        means = draws * most
        # The exact tails are slow, and matter only where a count is well off.
        off = np.abs(valid - means) > 2 * np.sqrt(means * (1 - most))
        high, low = np.ones((2, len(valid)))
        high[off] = noise.chance_of_at_least(valid[off], draws, most[off])
        off[self._sure :] = False
        low[off] = noise.chance_of_at_most(valid[off], draws, most[off])
        return high, low
