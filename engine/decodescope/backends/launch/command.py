"""A command that the user gave. It is a list of arguments, and no shell ever reads it."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise, product, takewhile
from pathlib import PurePath
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.stacks.flags import Flag

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATORS = frozenset(("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"))
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")
_SECRET = re.compile(r"(^|[-_])(key|token|secret|password)$|^-hft$", re.IGNORECASE)
_PASSWORD = re.compile(r"://[^/@\s]+@")
_SHELL = re.compile(r"(^|[/\\])(ba|z|da|fi)?sh$|\.(sh|bat|cmd|ps1)$")
_KEY_OPTIONS = ("--api-key", "VLLM_API_KEY", "LLAMA_API_KEY")
PORT = "{port}"
MAX_CONFIGURATIONS = 64


class Configuration(NamedTuple):
    name: str
    # Only the port is still to be filled in.
    words: list[str]


def split_command(text: str) -> list[str]:
    text = re.sub(r"\\\r?\n", " ", text)
    try:
        # On Windows a backslash is part of a path.
        words = shlex.split(text if os.name == "posix" else text.replace("\\", "\\\\"))
    except ValueError as error:
        raise DecodescopeError(f"Cannot read the command: {error}.") from error
    if operator := next(filter(_OPERATORS.__contains__, words), None):
        raise DecodescopeError(
            f"The command is run without a shell, so it cannot hold {operator}. Put it in a "
            "script, and give that."
        )
    if not without_assignments(words)[0]:
        raise DecodescopeError("Give the command that starts the server.")
    return words


def without_assignments(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The program with its arguments, and the variables that stood before it as NAME=VALUE."""
    leading = list(takewhile(_ASSIGNMENT.match, words))
    return list(words[len(leading) :]), dict(word.split("=", 1) for word in leading)


def configurations(words: Sequence[str], options: Sequence[str]) -> list[Configuration]:
    """One for each combination of the values. Each option is NAME=VALUE,VALUE,…"""
    names = {name for word in words for name in _PLACEHOLDER.findall(word)}
    if PORT[1:-1] not in names:
        raise DecodescopeError(f"The command must hold {PORT} where the server's port goes.")
    varied: dict[str, list[str]] = {}
    for option in options:
        name, has_values, values = (part.strip() for part in option.partition("="))
        if not has_values or name not in names - {PORT[1:-1]} or name in varied:
            raise DecodescopeError(
                f"{option} should name a placeholder of the command once, with its values, as "
                "slots=1,4 does for {slots}."
            )
        varied[name] = list(dict.fromkeys(value.strip() for value in values.split(",")))
    if unfilled := sorted(names - {PORT[1:-1], *varied}):
        raise DecodescopeError(f"The command holds {{{unfilled[0]}}}, which has no values to try.")
    if (count := math.prod(map(len, varied.values()))) > MAX_CONFIGURATIONS:
        raise DecodescopeError(
            f"Those values make {count:,} configurations, and the limit is {MAX_CONFIGURATIONS}."
        )
    combinations = (dict(zip(varied, own, strict=True)) for own in product(*varied.values()))
    return [Configuration(_name(own, varied), filled(words, own)) for own in combinations]


def _name(values: Mapping[str, str], varied: Mapping[str, list[str]]) -> str:
    """A result gets shared, so it names a file without its folder where that is enough."""
    parts = []
    for name, value in values.items():
        is_enough = len({PurePath(one).name for one in varied[name]}) == len(varied[name])
        empty = "''" if "none" in varied[name] else "none"
        parts.append(f"{name}={(PurePath(value).name if is_enough else value) or empty}")
    return ", ".join(parts)


def filled(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """A value stays within its argument. An argument that an empty value fills is left out."""
    results = (_PLACEHOLDER.sub(lambda hit: values.get(hit[1], hit[0]), word) for word in words)
    return [result for result, word in zip(results, words, strict=True) if result or not word]


def with_flag(words: Sequence[str], flag: Flag, value: str) -> list[str]:
    """In place of any value that the command gave it."""
    if flag.is_a_variable:
        return [
            f"{flag.name}={value}",
            *(one for one in words if not one.startswith(f"{flag.name}=")),
        ]
    kept, rest = [], iter(words)
    for word in rest:
        name, has_value, _ = word.partition("=")
        if name.replace("_", "-") not in (flag.name, *flag.other_names):
            kept.append(word)
        elif not has_value:
            next(rest, None)
    return [*kept, flag.name, value]


def with_a_free_port(words: Sequence[str], stack: str | None) -> list[str]:
    """For the command that a user always starts a known server with."""
    if any(PORT in word for word in words) or not stack:
        return list(words)
    if stack == "ollama":
        return with_flag(words, Flag("OLLAMA_HOST"), f"127.0.0.1:{PORT}")
    return with_flag(words, Flag("--port"), PORT)


def key_given_in(words: Sequence[str]) -> str | None:
    """The one that llama-server, vLLM or SGLang will then ask for."""
    parts = [part for word in words for part in word.split("=", 1)]
    return next((key for name, key in pairwise(parts) if name in _KEY_OPTIONS), None)


def check_that_options_arrive(words: Sequence[str]) -> None:
    """A script that drops an added option would make two sides the same server.

    Where we add the port too, a server that answers there has shown that it gets them.
    """
    program = without_assignments(words)[0]
    is_wrapped = bool(_SHELL.search(program[0]))
    if is_wrapped and ("-c" in program or any(PORT in word for word in words)):
        raise DecodescopeError(
            "A shell may not pass the cure's option on. Give the server's own command, or a script "
            f"that passes all its arguments on, with no {PORT}."
        )


def without_secrets(text: str, words: Sequence[str]) -> str:
    """Those that this command holds, also within an argument that is itself a command."""
    secrets, follows_a_name = set(), False
    for part in " ".join(words).split():
        name, has_value, value = part.partition("=")
        if follows_a_name and not part.startswith("-"):
            secrets.add(part.strip("'\""))
            continue
        is_named = bool(_SECRET.search(name))
        follows_a_name = is_named and not has_value and part.startswith("-")
        secrets |= {value.strip("'\"")} if is_named else set()
    for secret in filter(None, secrets):
        text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", "…", text)
    return _PASSWORD.sub("://…@", text)


def as_shown(words: Sequence[str]) -> str:
    """For a POSIX shell, and without its secrets, since a result gets sent on."""
    shown = []
    for word in words:
        name = found[0] if (found := _ASSIGNMENT.match(word)) else ""
        shown.append(name + _quoted(without_secrets(word.removeprefix(name), words)))
    return " ".join(shown)


def _quoted(word: str) -> str:
    is_plain = (
        shlex.quote(bare := word.replace(PORT, "0").replace("…", "0").removeprefix("~/")) == bare
    )
    return word if is_plain else shlex.quote(word)
