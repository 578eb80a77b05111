"""A command that the user gave. It is a list of arguments, and no shell ever reads it."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import takewhile

from decodescope.errors import DecodescopeError

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATORS = frozenset(("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"))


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
