"""Unpacks a flashinfer-bench solution, and calls it as a sampler."""

import importlib
import inspect
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from decodescope.errors import DecodescopeError
from decodescope.studies.solution_check.solution import Solution
from decodescope.studies.solution_check.trace import Failure
from decodescope.worker.sampling.adapters.user_file import describe_failure

_DTYPES = {"top_k": torch.int32, "top_p": torch.float32}


class SolutionSampler:
    """Has a sampler's signature. `scalars` are the settings that it gets as Python numbers."""

    def __init__(self, solution: Solution, run: Callable[..., Any], scalars: list[str]) -> None:
        self.run, self._inputs, self._scalars = run, solution.inputs, scalars
        self._takes_output = _takes_output(solution, run)
        self.error: BaseException | None = None
        self._returned: Any = None
        self._rows = 0

    def __call__(self, logits: Tensor, **settings: Any) -> Any:
        arguments = self.arguments(logits, settings)
        try:
            returned = self.run(*arguments)
        except (Exception, SystemExit) as error:
            self.error = error
            raise
        if self._takes_output:
            returned = arguments[-1]
        elif isinstance(returned, tuple | list) and len(returned) == 1:
            # The definition's one output may come in a sequence of outputs.
            returned = returned[0] if isinstance(returned[0], Tensor) else returned
        self._returned, self._rows = returned, len(logits)
        return returned

    def arguments(self, logits: Tensor, settings: dict[str, Any]) -> list[Any]:
        """All new, since a solution may change them in place."""
        rows, device = len(logits), logits.device
        arguments: list[Any] = []
        for name in self._inputs:
            if name == "probs":
                # softmax wakes torch's threads for even a tiny batch, which is slow under load.
                weights = (logits - logits.amax(-1, keepdim=True)).exp_()
                arguments.append(weights.div_(weights.sum(-1, keepdim=True)))
            elif name in self._scalars:
                arguments.append(
                    torch.as_tensor(settings[name], dtype=_DTYPES[name]).flatten()[0].item()
                )
            else:
                values = torch.as_tensor(settings[name], dtype=_DTYPES[name], device=device)
                arguments.append(values.expand(rows).clone(memory_format=torch.contiguous_format))
        if self._takes_output:
            # No token has this id, so a row that is not written fails.
            arguments.append(torch.full((rows,), -1, device=device))
        return arguments

    def failure(self) -> Failure:
        """What was wrong with its last call, once that has been refused."""
        if self.error:
            return "RUNTIME_ERROR"
        try:
            tokens = torch.as_tensor(self._returned)
        except (TypeError, ValueError, RuntimeError):
            return "INCORRECT_DTYPE"
        if tokens.shape != (self._rows,):
            return "INCORRECT_SHAPE"
        if tokens.is_floating_point() or tokens.dtype == torch.bool:
            return "INCORRECT_DTYPE"
        return "INCORRECT_NUMERICAL"


@contextmanager
def imported(solution: Solution) -> Iterator[Callable[..., Any]]:
    """Its entry point. The files stay while it is used, since Triton reads a kernel's source."""
    with tempfile.TemporaryDirectory(prefix="decodescope-solution-") as folder:
        package = Path(folder, f"solution_{uuid.uuid4().hex}")
        # Its files may import each other relatively, as a package, or by name.
        search_path = [folder, str(package)]
        sys.path += search_path
        try:
            yield _load(solution, package)
        finally:
            sys.path[:] = [place for place in sys.path if place not in search_path]
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
                    del sys.modules[name]


def _load(solution: Solution, package: Path) -> Callable[..., Any]:
    try:
        for source in solution.sources:
            file = package / source.path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source.content, encoding="utf-8")
        name = ".".join([package.name, *solution.entry_file.with_suffix("").parts])
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        reason = describe_solution_error(error, package.name)
        raise DecodescopeError(f"The solution cannot be loaded: {reason}") from error
    if not callable(run := getattr(module, solution.entry_function, None)):
        raise DecodescopeError(
            f"The solution's {solution.entry_file} has no function named {solution.entry_function}."
        )
    return run  # type: ignore[no-any-return]


def describe_solution_error(error: BaseException, package: str = "solution_") -> str:
    """With the line of the solution's own code, and not that of what called it."""
    frames = error.__traceback__
    while frames and not (
        frames.tb_next and frames.tb_next.tb_frame.f_globals.get("__name__", "").startswith(package)
    ):
        frames = frames.tb_next
    return describe_failure(error.with_traceback(frames))


def _takes_output(solution: Solution, run: Callable[..., Any]) -> bool:
    declared = solution.spec.destination_passing_style
    ways = [False, True] if declared is None else [declared]
    for takes_output in ways:
        names = [*solution.inputs, "samples"] if takes_output else solution.inputs
        try:
            inspect.signature(run).bind(*names)
        except TypeError:
            continue
        except ValueError:
            # A compiled function may not show its parameters.
            pass
        return takes_output
    raise DecodescopeError(
        f"The solution's {solution.entry_function} should take ({', '.join(names)}). "
        "Check its parameters, its definition and its destination_passing_style."
    )
