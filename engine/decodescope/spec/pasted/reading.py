"""Tells which kind of text was given, and has it read."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.spec.pasted.llama_command import PROGRAM, is_option, read_llama_command
from decodescope.spec.pasted.modelfile import is_modelfile, read_modelfile
from decodescope.spec.pasted.request import CURL, is_request, parse_body, read_curl, read_request
from decodescope.spec.pasted.setup import PastedSetup
from decodescope.spec.pasted.shell import Word, commands_in
from decodescope.spec.prompt_sets.request_fields import unsupported
from decodescope.spec.prompt_sets.row import RowError
from decodescope.spec.settings import FIELDS

KINDS = "a llama.cpp command, an Ollama Modelfile, or a request's JSON body, alone or in curl"
_FENCED = re.compile(r"\A\s*```\w*[ \t]*\n(.*)\n\s*```\s*\Z", re.DOTALL)
_COMMAND = re.compile(
    r"""
    # Options with no program, as a model's card gives them.
    \A--?[a-z][\w-]*[\s=]
    # Or a line that is no comment and does not begin as a sentence does, and runs a program.
    |^(?![ \t]*\#|[A-Z][a-z]*[:,]?\ [A-Za-z])(.{0,300}?[\s/\\"'>])??(
        (llama-(cli|completion|server)|(?<=[/\\])(main|server)|llama\.cpp:(server|light)[\w-]*)
        (\.exe)?["']?\s+([-–—$%]|[\\^`]\s)
        |curl(\.exe)?(?s:.{0,5000}?)\s(-[a-zA-Z]*d|--data[\w-]*|--json)[\s=\\]*["'@{$^\u2018]
    )
    """,
    re.VERBOSE | re.MULTILINE,
)


def read_pasted(text: str, folder: Path = Path()) -> PastedSetup:
    """Files that it names are looked for in the folder."""
    if len(text) > MAX_TEXT_LENGTH:
        raise DecodescopeError(f"The text is over the limit of {MAX_TEXT_LENGTH:,} characters.")
    text = _plain(text)
    try:
        if text.startswith("{"):
            return read_request(parse_body(text))
        if is_modelfile(text):
            return read_modelfile(text, folder)
        return _read_command(text, folder)
    except RowError as error:
        raise DecodescopeError(f"The text {error}") from error


def is_pasted(text: str) -> bool:
    """Whether it looks like a text for `read_pasted`, and not like a run file."""
    if (text := _plain(text)).startswith("{"):
        try:
            return is_request(json.loads(text, strict=False))
        except (ValueError, RecursionError):
            # So that its reader names the syntax error.
            return is_request(dict.fromkeys(re.findall(r'"(\w+)"\s*:', text), 1))
    # A run file's prompt may quote a command.
    keys = re.findall(r"(?m)^(\w+):", text)
    return is_modelfile(text) or (FIELDS.keys().isdisjoint(keys) and bool(_COMMAND.search(text)))


def read_pasted_file(path: Path) -> PastedSetup | None:
    """None if it holds something else, such as a run file."""
    text = read_text(path, MAX_TEXT_LENGTH)
    return read_pasted(text, path.parent) if is_pasted(text) else None


def _plain(text: str) -> str:
    """Without what a clipboard or a web page adds."""
    text = re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff")
    return _FENCED.sub(r"\1", text).strip()


def _read_command(text: str, folder: Path) -> PastedSetup:
    readers: list[Callable[[], PastedSetup]] = []
    for words in commands_in(text) if _COMMAND.search(text) else ():
        if is_option(words[0]):
            words.insert(0, Word("llama-cli"))
        for position, word in enumerate(words):
            # llama.cpp reads options from the environment too.
            if variable := re.match(r"(?:\$env:)?(LLAMA_ARG_\w+)(=|$)", word.text):
                raise unsupported(variable[1], "Give it as an option instead.")
            rest = words[position + 1 :]
            if CURL.fullmatch(word.text) and any(
                "{" in word.text or "@" in word.text for word in rest
            ):
                readers.append(partial(read_curl, rest, folder))
                break
            if PROGRAM.fullmatch(word.text) and rest and is_option(rest[0]):
                readers.append(partial(read_llama_command, word.text, rest, folder))
                break
    if len(readers) > 1:
        raise DecodescopeError(f"The text holds {len(readers)} commands with settings. Keep one.")
    if not readers:
        raise DecodescopeError(f"No settings were found. The text should be {KINDS}.")
    return readers[0]()
