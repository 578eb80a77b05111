"""Cases with stages beyond the four that every sampler takes, such as the penalties and XTC."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.errors import DecodescopeError
from decodescope.sampling.filters import softmax
from decodescope.sampling.order import full_order
from decodescope.sampling.reference import ranking
from decodescope.sampling.samplers import OURS, SamplingParams
from decodescope.sampling.stages import STAGES, ChainParams, History, after_all
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.spec import SamplerCheckSpec

# The logits that these stages leave of a row.
RunStages: TypeAlias = Callable[[NDArray[Any], ChainParams, tuple[str, ...], History], NDArray[Any]]
# By the tokens' ranks. The output ends with a pair that the prompt has, which DRY looks for.
_PROMPT, _OUTPUT = (4, 0, 1, 2, 3), (0, 0, 5, 1, 0, 1)


def after_further_stages(case: Case, spec: SamplerCheckSpec, run: RunStages = after_all) -> Case:
    """What is then left for the sampler to do.

    As in a run, the penalties and DRY come before any sampler, and only ours has the other stages.
    """
    if not case.chains:
        return case
    order = full_order(spec.order)
    rows, params = [], []
    for row, chain in zip(case.logits, case.chains, strict=True):
        stages = tuple(stage for stage in order if STAGES[stage].is_on(chain))
        further = tuple(stage for stage in stages if stage not in SamplingParams._fields)
        history = _history(row)
        if any(token >= len(row) for token, _ in chain.logit_bias):
            raise DecodescopeError(
                f"A logit bias names a token past these rows' {len(row):,}. Clear the bias."
            )
        filters = [STAGES[stage].label for stage in further if STAGES[stage].effect != "adjusts"]
        if filters and spec.sampler != OURS:
            raise DecodescopeError(
                f"Only the {OURS} sampler has {filters[0]} here. Leave that option out."
            )
        if spec.sampler != OURS or (not filters and stages[: len(further)] == further):
            rows.append(run(row, chain, further, history))
            params.append(chain.basic)
            continue
        # XTC acts at some tokens and not at others, so the draws are of a mixture.
        acting, idle = (
            softmax(run(row, chain, stages, history._replace(xtc_draw=draw)).astype(float))
            for draw in (0, 1)
        )
        with np.errstate(divide="ignore"):
            rows.append(np.log(idle + chain.xtc_probability * (acting - idle)))
        params.append(SamplingParams())
    return case._replace(logits=np.array(rows, np.float32), params=params)


def settings_of(chain: ChainParams) -> dict[str, Any]:
    """The fields of a row's result that say what was asked."""
    basic = chain.basic._asdict()
    further = {
        name: value
        for name, value in chain._asdict().items()
        if name not in basic and value != ChainParams._field_defaults[name]
    }
    return basic | {"further_settings": further}


def _history(row: NDArray[Any]) -> History:
    """Made of the row's likeliest tokens, so that a penalty shows."""
    order = ranking(row)[0]
    return History(order[np.array(_PROMPT + _OUTPUT) % len(order)], len(_PROMPT))
