"""Gives a command an option for each of some settings, from their declarations."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, Any, Literal, TypeAlias

from typer import Option

from decodescope.spec.settings import SETTINGS, Declared

Command: TypeAlias = Callable[..., None]

_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT"}
_HEADINGS = {
    "model": "Model",
    "prompt": "Prompts",
    "template": "Prompts",
    "infill": "Fill-in-the-middle tokens",
    "grammar": "Grammar",
    "decoding": "Sampling and length",
    "stages": "More sampler stages",
    "speculation": "Speculative decoding",
    "requests": "Requests",
    "limits": "Latency limits",
    "runtime": "Runtime",
}


def with_settings(keys: Iterable[str], each_row: bool = False) -> Callable[[Command], Command]:
    """The options take the place of the command's parameter `changes`, which gets those given.

    With `each_row` an option is text, which may hold a value for each row of a batch.
    """
    settings = {key.replace(".", "__"): SETTINGS[key] for key in keys}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**arguments: Any) -> None:
            values = ((declared, arguments.pop(name)) for name, declared in settings.items())
            changes = {
                declared.key: _value(declared, value)
                for declared, value in values
                if value is not None
            }
            command(changes=changes, **arguments)

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name == "changes":
                parameters += [_parameter(*named, each_row) for named in settings.items()]
            else:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
        # typer reads both.
        vars(call)["__signature__"] = inspect.Signature(parameters)
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _parameter(name: str, declared: Declared, each_row: bool) -> inspect.Parameter:
    kind: Any = Literal[declared.choices] if declared.choices else declared.value_type
    if declared.is_list:
        kind = list[str]
    option = Option(
        *declared.options,
        help=_help(declared),
        metavar=_metavar(declared),
        rich_help_panel=_heading(declared),
        case_sensitive=False,
    )
    if each_row:
        explanation = "One value, or a comma-separated value for each row."
        kind, option = str, Option(declared.option, help=explanation)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _metavar(declared: Declared) -> str | None:
    if declared.setting.from_file:
        return "FILE"
    return None if declared.choices else _METAVARS.get(declared.value_type)


def _heading(declared: Declared) -> str | None:
    """A setting with an editor of its own in the form has no section."""
    setting = declared.setting
    return _HEADINGS.get(setting.section or setting.chooses or declared.key)


def _help(declared: Declared) -> str:
    setting, default = declared.setting, declared.default
    sentences = [declared.explanation]
    if setting.unit:
        sentences.append(f"In {setting.unit}.")
    if declared.is_list:
        sentences.append("May be repeated.")
    if default is True:
        sentences.append("Default: on.")
    elif setting.unset or (type(default) in (str, int, float) and default != ""):
        sentences.append(f"Default: {setting.unset or str(default).removesuffix('.0')}.")
    return " ".join(sentences)


def _value(declared: Declared, value: Any) -> Any:
    if declared.is_list and declared.value_type is int:
        return [number for numbers in value for number in numbers.split(",")]
    return value
