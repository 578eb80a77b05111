"""The batches on which a solution is tried: a workload file's, or built-in ones."""

from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from decodescope.errors import DecodescopeError, first_line
from decodescope.files import MAX_FILE_LENGTH, read_text
from decodescope.sampling.samplers import SamplingParams
from decodescope.sampling.stages import ChainParams
from decodescope.session.info import FrozenModel
from decodescope.studies.sampler_check.cases import MAX_ROWS, MAX_VALUES, Case
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.suite import built_in_cases
from decodescope.studies.solution_check.solution import Solution, parse

# For the built-in rows. Each row's differ, and in the last only the likeliest token is left.
_BUILT_IN_SETTINGS: dict[str, list[Any]] = {"top_k": [5, 12, 9, 1], "top_p": [0.9, 0.6, 0.8, 0.3]}
# Up to this size, a definition's own vocabulary costs little.
_SMALL_VOCABULARY = 256
_WORKLOAD_SECONDS = 10
# Enough for probabilities that were once rounded to bfloat16.
_SUM_TOLERANCE = 0.01


class RandomInput(FrozenModel):
    type: Literal["random"]


class ScalarInput(FrozenModel):
    type: Literal["scalar"]
    value: int | float


class SafetensorsInput(FrozenModel):
    type: Literal["safetensors"]
    path: str
    tensor_key: str


class BenchWorkload(FrozenModel):
    uuid: str = Field(min_length=1)
    axes: dict[str, Annotated[int, Field(ge=0)]]
    inputs: dict[
        str, Annotated[RandomInput | ScalarInput | SafetensorsInput, Field(discriminator="type")]
    ]


class WorkloadLine(FrozenModel):
    definition: str
    workload: BenchWorkload


class SolutionBatch(NamedTuple):
    name: str
    # Called when its turn comes, since a file's workloads together can take gigabytes.
    load: Callable[[], Case]
    workload: BenchWorkload | None = None

    @property
    def scalars(self) -> list[str]:
        """The settings that are passed as Python numbers, and not as tensors."""
        inputs = self.workload.inputs if self.workload else {}
        return [name for name, given in inputs.items() if isinstance(given, ScalarInput)]


def batches_for(
    solution: Solution, workloads: Path | None, seed: int, settings: dict[str, list[Any]]
) -> tuple[list[SolutionBatch], str]:
    """The batches, and where they are from in words."""
    if workloads:
        return read_workloads(workloads, solution, seed), f"the workloads of {workloads.name}"
    return [built_in_batch(solution, settings)], "the built-in rows"


def read_workloads(path: Path, solution: Solution, seed: int) -> list[SolutionBatch]:
    """Reads the workloads of the solution's definition, each once."""
    lines = [
        parse(WorkloadLine, line, f"Line {number:,} of {path} is not a workload")
        for number, line in enumerate(read_text(path, MAX_FILE_LENGTH).split("\n"), 1)
        if line.strip()
    ]
    workloads = {
        line.workload.model_dump_json(): line.workload
        for line in lines
        if line.definition == solution.definition
    }
    if not workloads:
        others = f" Its first is for {lines[0].definition}." if lines else ""
        raise DecodescopeError(f"{path} has no workload for {solution.definition}.{others}")
    batches = [
        SolutionBatch(
            workload.uuid, partial(_load, workload, path, solution, [seed, index]), workload
        )
        for index, workload in enumerate(workloads.values())
    ]
    # A bad one is refused before any of the solution's code runs.
    for batch in batches:
        batch.load()
    return batches


def built_in_batch(solution: Solution, settings: dict[str, list[Any]]) -> SolutionBatch:
    """The built-in rows, among zeros if the solution needs its definition's vocabulary."""
    usual = {name: values for name, values in _BUILT_IN_SETTINGS.items() if name in solution.inputs}
    # With no settings at all, the built-in cases would be those of every check.
    [case] = built_in_cases({"top_p": [1]} | usual | settings)
    width = solution.vocab_size
    if width and (width <= _SMALL_VOCABULARY or solution.mentions(width)):
        kept = min(width, case.logits.shape[1])
        logits = np.full((len(case.logits), width), -np.inf, np.float32)
        logits[:, np.linspace(0, width - 1, kept).astype(int)] = case.logits[:, :kept]
        case = case._replace(logits=logits)
    return batch_of("built-in", case, solution)


def batch_of(name: str, case: Case, solution: Solution) -> SolutionBatch:
    """For rows and settings that are not a workload's."""
    off = ChainParams()._asdict()
    for params in case.chains or case.params:
        for setting, value in params._asdict().items():
            if setting not in solution.inputs and value != off[setting]:
                raise DecodescopeError(
                    f"The solution takes only {', '.join(solution.inputs)}, so {setting} "
                    f"{value} has no effect on it. Leave that setting out."
                )
    if "top_k" in solution.inputs:
        # To many kernels, a top-k of 0 does not mean "off".
        width = case.logits.shape[1]
        case = case._replace(params=[p._replace(top_k=p.top_k or width) for p in case.params])
    return SolutionBatch(name, lambda: case)


def _load(workload: BenchWorkload, path: Path, solution: Solution, seed: list[int]) -> Case:
    try:
        return _make_case(workload, path, solution, np.random.default_rng(seed))
    except DecodescopeError as error:
        raise DecodescopeError(f"Workload {workload.uuid} of {path}: {error}") from error


def _make_case(
    workload: BenchWorkload, path: Path, solution: Solution, random: np.random.Generator
) -> Case:
    if unknown := [name for name in workload.inputs if name not in solution.inputs]:
        raise DecodescopeError(
            f"It gives {unknown[0]}, but the solution takes only {', '.join(solution.inputs)}."
        )
    logits = _logits(workload, path, solution, random)
    rows = len(logits)
    # flashinfer-bench's own random settings are mostly out of range, and so would test little.
    drawn = {"top_k": random.integers(2, 64, rows), "top_p": random.uniform(0.5, 0.95, rows)}
    columns = {}
    for name in (name for name in drawn if name in solution.inputs):
        given = workload.inputs.get(name)
        values: NDArray[Any] = drawn[name]
        if isinstance(given, ScalarInput):
            values = np.full(rows, given.value)
        elif isinstance(given, SafetensorsInput):
            values = _read_tensor(given, path)
        columns[name] = _setting_column(name, values, rows)
    params = [
        SamplingParams(**{name: values[row] for name, values in columns.items()})
        for row in range(rows)
    ]
    return Case([f"{workload.uuid[:8]} row {row}" for row in range(rows)], logits, params)


def _logits(
    workload: BenchWorkload, path: Path, solution: Solution, random: np.random.Generator
) -> NDArray[np.float32]:
    rows = workload.axes.get("batch_size")
    given = workload.inputs.get("probs")
    if isinstance(given, ScalarInput):
        raise DecodescopeError("Its probs are a scalar. They should be a tensor.")
    if not isinstance(given, SafetensorsInput):
        width = workload.axes.get("vocab_size", solution.vocab_size)
        if rows is None or width is None:
            raise DecodescopeError("Random probs need batch_size and vocab_size among its axes.")
        _check_size(rows, width)
        return random.standard_normal((rows, width), np.float32)
    probs = _read_tensor(given, path)
    if probs.ndim != 2 or probs.dtype != np.float32 or rows not in (None, len(probs)):
        raise DecodescopeError(
            f"Its probs should be float32 shaped [{rows or 'batch_size'}, vocab_size], "
            f"not {probs.dtype} {list(probs.shape)}."
        )
    _check_size(*probs.shape)
    sums_to_one = np.abs(probs.sum(1, dtype=float) - 1) <= _SUM_TOLERANCE
    if (bad := ~sums_to_one | (probs < 0).any(1)).any():
        raise DecodescopeError(
            f"Row {bad.argmax():,} of its probs should have no negative value, and sum to 1."
        )
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(probs))


def _check_size(rows: int, width: int) -> None:
    if not 0 < rows * width <= MAX_VALUES or rows > MAX_ROWS:
        raise DecodescopeError(
            f"It has {rows:,} rows of {width:,}. It should have 1 to {MAX_ROWS:,} rows, and "
            f"{MAX_VALUES:,} values at most."
        )


def _setting_column(name: str, values: NDArray[Any], rows: int) -> list[Any]:
    """Out of range they stay as they are: such a top-k is off, and a top-p of 0 is greedy."""
    with np.errstate(all="ignore"):
        exact = values.astype(float)
        typed = exact.astype(np.int32 if name == "top_k" else np.float32)
    fits = (typed == exact).all() if name == "top_k" else np.isfinite(typed).all()
    if values.shape != (rows,) or not fits:
        raise DecodescopeError(f"Its {name} should be one {typed.dtype} for each of {rows:,} rows.")
    return list(typed.tolist())


def _read_tensor(given: SafetensorsInput, workloads: Path) -> NDArray[Any]:
    from safetensors import SafetensorError, safe_open

    # The path starts at the data set's root, which is some folder above the workload file.
    places = (folder / given.path for folder in workloads.absolute().parents)
    try:
        if not (file := next((place for place in places if place.is_file()), None)):
            raise DecodescopeError(f"There is no {given.path} beside or above the workload file.")
        with safe_open(file, framework="numpy") as tensors:  # type: ignore[no-untyped-call,unused-ignore]
            return np.asarray(tensors.get_tensor(given.tensor_key))
    except (SafetensorError, OSError, TypeError) as error:
        raise DecodescopeError(
            f"Cannot read {given.tensor_key} from {given.path}: {first_line(error).rstrip('.')}. "
            "If the data set is a Git clone, fetch its large files with `git lfs pull`."
        ) from error


def with_time_for(spec: SamplerCheckSpec, batches: Sized) -> SamplerCheckSpec:
    """A workload is verified one batch to a call, so many of them need more than the usual time."""
    return spec.model_copy(update={"seconds": max(spec.seconds, _WORKLOAD_SECONDS * len(batches))})
