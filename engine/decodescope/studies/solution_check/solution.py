"""A flashinfer-bench Solution file. Reading one runs none of its code."""

import ast
import re
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.session.info import FrozenModel

M = TypeVar("M", bound=BaseModel)
# In the order in which flashinfer-bench passes them.
INPUTS = ("probs", "top_k", "top_p")
_LANGUAGES = ("python", "triton")


class SourceFile(FrozenModel):
    path: str
    content: str

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        parts = PurePosixPath(path).parts
        # A backslash or a drive leads out of the folder on Windows.
        if not parts or path.startswith("/") or ".." in parts or re.search(r"[\\:\0]", path):
            raise ValueError(f"{path!r} should be a relative path inside the solution's folder")
        return path


class BuildSpec(FrozenModel):
    language: str
    entry_point: str = Field(pattern=r"^[^:]+::\w+$")
    # Whether it writes into a last argument. Older files do not say, and their function shows it.
    destination_passing_style: bool | None = None


class Solution(FrozenModel):
    name: str = Field(min_length=1)
    definition: str = Field(min_length=1)
    spec: BuildSpec
    sources: list[SourceFile] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_its_files_once(self) -> Self:
        paths = [PurePosixPath(source.path) for source in self.sources]
        if len(set(paths)) < len(paths):
            raise ValueError("two of its sources have the same path")
        if self.entry_file not in paths:
            raise ValueError(f"its entry point's file {self.entry_file} is not among its sources")
        return self

    @property
    def entry_file(self) -> PurePosixPath:
        return PurePosixPath(self.spec.entry_point.partition("::")[0])

    @property
    def entry_function(self) -> str:
        return self.spec.entry_point.partition("::")[2]

    @property
    def inputs(self) -> list[str]:
        """What its definition's name says that it takes, or else what its function names."""
        words = self.definition.lower().replace("_", "")
        if settings := [name for name in INPUTS[1:] if name.replace("_", "") in words]:
            return ["probs", *settings]
        return [name for name in self._parameters() if name in INPUTS]

    @property
    def vocab_size(self) -> int | None:
        """Definitions end in it, as in top_k_sampling_from_probs_v128256."""
        ending = re.search(r"_v(\d{2,7})$", self.definition)
        return int(ending[1]) if ending else None

    def mentions(self, number: int) -> bool:
        return any(
            re.search(rf"(?<!\d){number}(?!\d)", source.content.replace("_", ""))
            for source in self.sources
        )

    def _parameters(self) -> list[str]:
        entry = next(
            source for source in self.sources if PurePosixPath(source.path) == self.entry_file
        )
        try:
            statements = ast.parse(entry.content).body
        except (SyntaxError, ValueError) as error:
            raise DecodescopeError(
                f"The solution's {entry.path} is not Python: {error}."
            ) from error
        for statement in statements:
            if isinstance(statement, ast.FunctionDef) and statement.name == self.entry_function:
                return [
                    argument.arg for argument in (*statement.args.posonlyargs, *statement.args.args)
                ]
        return []


def read_solution(path: Path) -> Solution:
    solution = parse(Solution, read_text(path, MAX_TEXT_LENGTH), f"{path} is not a Solution")
    if solution.spec.language not in _LANGUAGES or solution.entry_file.suffix != ".py":
        raise DecodescopeError(
            f"{path} is a {solution.spec.language} solution that starts in {solution.entry_file}. "
            "Only Python and Triton solutions that start in a .py file can be verified."
        )
    if "probs" not in solution.inputs or "min_p" in solution.definition:
        raise DecodescopeError(
            f"{path} solves {solution.definition}. Only samplers that take probs, and perhaps "
            "top_k and top_p, can be verified."
        )
    return solution


def parse(kind: type[M], text: str, complaint: str) -> M:
    """One of flashinfer-bench's records, or a message that names what is wrong with it."""
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        raise DecodescopeError(
            f"{complaint} of flashinfer-bench: {f'{place}: ' if place else ''}{reason}."
        ) from error
