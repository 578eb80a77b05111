"""How a setting is declared.

A field of `RunSpec`, or of one of its groups, is a setting if it is annotated with a `Setting`. Its
option, its field in the form, its key in a run file and its name in a sweep all come from that.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH

# Settings by their dotted keys, such as "grammar.engine".
Changes: TypeAlias = dict[str, Any]
FormSection = Literal[
    "model",
    "infill",
    "template",
    "grammar",
    "decoding",
    "stages",
    "speculation",
    "requests",
    "limits",
    "runtime",
]
UserText = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
# Its text or its id.
TokenName = Annotated[str | int, AfterValidator(str)]
# YAML reads a bare on or off as true or false.
Switch = Annotated[
    Literal["auto", "on", "off"],
    BeforeValidator(lambda value: "on" if value is True else "off" if value is False else value),
]
LOCAL_BACKEND, SERVER_BACKEND = "local", "server"
LOCAL_ONLY, SERVER_ONLY = (LOCAL_BACKEND,), (SERVER_BACKEND,)


@dataclass(frozen=True)
class Setting:
    """Its type, default and range are those of the field that it annotates."""

    label: str
    help: str
    # None for one that the form has an editor of its own for.
    section: FormSection | None = None
    # How many of its section's columns it takes.
    width: int = 1
    unit: str = ""
    # What it means when it is not set, if its default does not say.
    unset: str = ""
    # Of a list, as it is typed in the form.
    example: str = ""
    # Whether whitespace at its ends is part of its text.
    keeps_whitespace: bool = False
    # Values to offer, where others are allowed too.
    suggestions: tuple[str, ...] = ()
    # Its options, if they are not named after its key. The flag that turns it off has a slash.
    options: tuple[str, ...] = ()
    # Whether the option gives a file, from which the value is read.
    from_file: bool = False
    # The settings that cannot stand beside it. Given later, it replaces them.
    excludes: tuple[str, ...] = ()
    # The setting that it tells more about. It goes when that one is changed.
    belongs_to: str | None = None
    # Under another model or prompt, a session's tokens are no longer the answer.
    chooses: Literal["model", "prompt"] | None = None
    # Whether a prompt in a set can have its own.
    per_request: bool = False
    # The back ends that honour it, if not all do.
    backends: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Requires:
    """Annotates a setting that has an effect only if this holds of the group that it is in."""

    holds: Callable[[Any], bool]
    # It goes on from "The setting NAME".
    refusal: str
    # The option that turns it off on purpose, so that a run file's value is dropped, not refused.
    switch: str | None = None
    # Whether `holds` is to get the whole spec instead.
    of_the_run: bool = False


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def validated(kind: type[S], settings: dict[str, Any]) -> S:
    """Names the first setting that is wrong, in one plain sentence."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise DecodescopeError(_explain(error)) from error


def _explain(error: ValidationError) -> str:
    problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
    name = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    name = name.rpartition(".")[2]
    if problem["type"] == "missing":
        return f"No {name} was given. Set one and run again."
    if problem["type"] == "extra_forbidden":
        where = ".".join(map(str, problem["loc"]))
        return f"There is no setting named {where}. Check its spelling and place."
    rule = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"The setting {name} is {reprlib.repr(problem['input']):.60}; it {_as_clause(rule)}."


def _as_clause(rule: str) -> str:
    _, should, rest = rule.partition("should")
    return should + rest if should else f"is not valid: {rule}"
