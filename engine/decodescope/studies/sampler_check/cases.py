"""The rows of logits on which a sampler is tried, and what further stages make of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.tokens.funnel import sampler_input, saved_logits, tokens_with_logits
from decodescope.backends.local.wire import Message
from decodescope.errors import DecodescopeError, first_line
from decodescope.sampling.filters import softmax
from decodescope.sampling.order import full_order
from decodescope.sampling.reference import ranking
from decodescope.sampling.samplers import OURS, SamplingParams
from decodescope.sampling.stages import STAGES, ChainParams, History, after_all
from decodescope.session.records import Rows, make_rows
from decodescope.session.session import Session
from decodescope.spec.declaration import validated
from decodescope.spec.groups.sampling import Sampling
from decodescope.studies.sampler_check.contract import SamplerCheckSpec

MAX_ROWS = 10_000
MAX_VALUES = 2**27
# The logits that these stages leave of a row.
RunStages: TypeAlias = Callable[[NDArray[Any], ChainParams, tuple[str, ...], History], NDArray[Any]]
# By the tokens' ranks. The output ends with a pair that the prompt has, which DRY looks for.
_PROMPT, _OUTPUT = (4, 0, 1, 2, 3), (0, 0, 5, 1, 0, 1)


class Case(NamedTuple):
    """One batch."""

    names: list[str]
    logits: NDArray[np.float32]
    params: list[SamplingParams]
    # For each row, if any has a stage on beyond the four of `params`.
    chains: tuple[ChainParams, ...] = ()
    # The built-in check that it belongs to.
    check: str = ""
    # Set where draws cost so much that it gets only a few, which catch only gross faults.
    spot_draws: int | None = None
    # Whether a call may hold many copies of the batch.
    is_repeated: bool = True
    # It gets so many times its share of the time, to show small errors.
    weight: int = 1


def make_case(names: list[str], logits: NDArray[Any], settings: dict[str, list[Any]]) -> Case:
    """Each setting has one value, or one for each row."""
    for name, values in settings.items():
        if len(values) not in (1, len(logits)):
            raise DecodescopeError(
                f"There are {len(logits):,} rows and {len(values):,} values of {name}. "
                "Give one value, or one for each row."
            )
    chosen = (
        {name: values[row % len(values)] for name, values in settings.items()}
        for row in range(len(logits))
    )
    chains = tuple(validated(Sampling, given).chain_params for given in chosen)
    is_basic = all(chain == ChainParams(*chain.basic) for chain in chains)
    params = [chain.basic for chain in chains]
    return Case(names, logits.astype(np.float32), params, () if is_basic else chains)


def pack_cases(cases: list[Case]) -> tuple[list[Any], Rows]:
    """For the wire: all but the logits as JSON, and those as rows."""
    values = np.concatenate([case.logits.ravel() for case in cases])
    shapes = [(case.names, case.logits.shape[1], *case[2:]) for case in cases]
    return shapes, {"logits": make_rows("logits", len(values), logit=values, allowed=1)}


def unpack_cases(message: Message) -> list[Case]:
    values, cases = np.ascontiguousarray(message.rows["logits"]["logit"]), []
    for names, width, params, chains, *rest in message.body["cases"]:
        logits, values = np.split(values, [len(names) * width])
        params = [SamplingParams(*row) for row in params]
        chains = tuple(ChainParams._make(map(_hashable, chain)) for chain in chains)
        cases.append(Case(names, logits.reshape(-1, width), params, chains, *rest))
    return cases


def _hashable(value: Any) -> Any:
    """JSON has made lists of the tuples."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def session_case(session: Session, settings: dict[str, list[Any]]) -> Case:
    """The steps whose logits it kept, by default under its own settings."""
    saved = {index: saved_logits(session, index) for index in tokens_with_logits(session)}
    logits = [sampler_input(session, index, row) for index, row in saved.items() if row is not None]
    if not logits:
        raise DecodescopeError("The session kept no logits. Run it again with the detail full.")
    recorded = {
        name: [value] for name, value in session.spec_of(0).sampling.params._asdict().items()
    }
    names = [f"step {session.tokens['step'][index]}" for index in saved]
    return make_case(names, np.array(logits), recorded | settings)


def file_case(path: Path, are_probabilities: bool, settings: dict[str, list[Any]]) -> Case:
    try:
        # Mapped, so that a file past the limits is refused unread.
        values = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise DecodescopeError(
            f"{path} is not an array of numbers ({first_line(error)}). Save it with numpy.save."
        ) from error
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiu":
        raise DecodescopeError(
            f"{path} should hold numbers shaped [rows, vocabulary], "
            f"not {values.dtype} {values.shape}."
        )
    rows: NDArray[Any] = np.atleast_2d(values)
    if not rows.size:
        raise DecodescopeError(f"{path} is an empty batch. Give it at least one row.")
    if len(rows) > MAX_ROWS or rows.size > MAX_VALUES:
        raise DecodescopeError(
            f"{path} has {len(rows):,} rows of {rows.shape[1]:,}. The limits are {MAX_ROWS:,} rows "
            f"and {MAX_VALUES:,} values."
        )
    with np.errstate(over="ignore", divide="ignore"):
        _refuse(np.isnan(rows).any(1), path, "holds NaN")
        if are_probabilities:
            _refuse(
                (rows < 0).any(1), path, "holds a negative probability; for logits use --logits"
            )
            rows = np.log(rows.astype(np.promote_types(rows.dtype, np.float32)))
        rows = rows.astype(np.float32)
    _refuse((rows == np.inf).any(1), path, "holds infinity")
    _refuse((rows == -np.inf).all(1), path, "has an empty mask: no token can be drawn")
    return make_case([f"row {row}" for row in range(len(rows))], rows, settings)


def _refuse(bad_rows: Any, path: Path, problem: str) -> None:
    if bad_rows.any():
        raise DecodescopeError(f"Row {bad_rows.argmax():,} of {path} {problem}.")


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
