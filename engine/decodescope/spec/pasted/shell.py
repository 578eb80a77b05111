"""Splits shell commands into words, as bash, cmd or PowerShell would. Nothing is run or expanded.

shlex knows only POSIX quoting, and does not tell which words a shell would have expanded.
"""

import codecs
import re
from typing import NamedTuple

from decodescope.errors import DecodescopeError


class Word(NamedTuple):
    text: str
    # Whether it holds a variable or a command, whose value only a shell knows.
    needs_a_shell: bool = False

    def value_for(self, name: str) -> str:
        if self.needs_a_shell:
            raise DecodescopeError(
                f"The value of {name} holds a shell's variable or command, and nothing is run or "
                "expanded here. Write the value out."
            )
        return self.text


class _Shell(NamedTuple):
    """Patterns for what differs between shells."""

    continuation: str
    # Of one character: outside quotes, and between double quotes.
    escape: str
    quoted_escape: str
    expansion: str
    comment: str = r"#.*"


_VARIABLE = r"\$\([^)]*\)|\$\{[^}]*\}|\$[A-Za-z_@][\w:]*"
_BASH = _Shell(r"\\", r"\\.", r'\\["\\$`\n]', rf"{_VARIABLE}|`[^`]*`")
_CMD = _Shell(r"\^", r'\^.|\\"', r'\\"|""', r"%[A-Za-z_]\w+%|%[*\d]", r"(?i:rem\s|::|#).*")
_POWERSHELL = _Shell("`", r'`.|\\"', r'\\?`.|\\"|""', _VARIABLE)
# A continued line, a prompt, or other syntax that only one shell has.
_SIGNS = (
    (r"\s\\[ \t]*\n|<<|\$'", _BASH),
    (r"\s\^[ \t]*\n|\A\s*([A-Za-z]:\\[^>\n]*>|(?i:@echo off))", _CMD),
    (r"\s`[ \t]*\n|\A\s*(PS |& |\.\\)", _POWERSHELL),
)
# The program's own name, or a path, which bash would strip of its backslashes.
_SIGN_OF_WINDOWS = r"(?i)\b(curl|llama-\w+|main|server)\.exe\s|\s[a-z]:\\|\w\\[\w.-]+\.gguf"
# A comment, an escaped quote, or a string in any kind of quotes.
_QUOTED = re.compile(
    r"""(?<!\S)#[^\n]*|\\["']|"(?:\\.|[^"\\])*"|'[^']*'|\u201c[^\u201d]*|\u2018[^\u2019]*""", re.S
)
_POWERSHELL_ESCAPES = {"`n": "\n", "`t": "\t", "`r": "\r"}
_OPERATOR = re.compile(r"\n|&&|\|\|?|;|&(?!>)")
_OUTPUT = re.compile(r"""[\d&*]?>>?(&\d|[ \t]*("[^"]*"|'[^']*'|[^\s;|&]+))""")
_HERE_DOCUMENT = re.compile(r"""<<-?\s*(['"]?)(\w+)\1(.*)\n((?s:.*?))\n\s*\2[ \t]*$""", re.M)
_PROMPT = re.compile(r"\A\s*(PS [^>\n]*>|[A-Za-z]:\\[^>\n\"]*>|>(?= ))")
# Web pages and word processors curl the quotes around a word.
_CLOSING_QUOTES = {"\u201c": "\u201d", "\u2018": "\u2019"}


def commands_in(text: str) -> list[list[Word]]:
    """A here-document becomes the two words `<<` and its text."""
    return _Splitter(_PROMPT.sub("", text), _shell_of(text)).commands()


def _shell_of(text: str) -> _Shell:
    """Bash, unless the command's own syntax shows another. What it quotes shows nothing."""
    syntax = _QUOTED.sub(lambda quoted: quoted[0][0], text)
    for sign, shell in _SIGNS:
        if re.search(sign, syntax):
            return shell
    if re.search(_SIGN_OF_WINDOWS, syntax):
        # cmd has no single quotes.
        return _POWERSHELL if "'" in syntax else _CMD
    return _BASH


class _Splitter:
    def __init__(self, text: str, shell: _Shell) -> None:
        self._text, self._shell, self._position = text, shell, 0
        self._needs_a_shell = False
        # A terminal shows a prompt of its own on each line that goes on from another.
        self._continuation = rf"{shell.continuation}[ \t]*(\n|\Z)\s*((>>?|More\?) )?"

    def commands(self) -> list[list[Word]]:
        commands: list[list[Word]] = [[]]
        while self._position < len(self._text):
            # A line of options belongs to the line above, also where its backslash was lost.
            if self._take(rf"[^\S\n]+|{self._continuation}|\n\s*(?=-)|{self._shell.comment}"):
                continue
            if self._take(_OPERATOR):
                commands.append([])
            elif document := self._take(_HERE_DOCUMENT):
                is_expanded = not document[1] and re.search(_VARIABLE, document[4])
                rest = _Splitter(document[3], self._shell).commands()
                commands[-1] += [Word("<<"), Word(document[4], bool(is_expanded))]
                commands[-1] += rest[0] if rest else []
            elif not self._take(_OUTPUT):
                commands[-1].append(self._word())
        return [command for command in commands if command]

    def _take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._position):
            self._position = match.end()
        return match

    def _word(self) -> Word:
        self._needs_a_shell = False
        parts: list[str] = []
        while (part := self._part(is_first=not parts)) is not None:
            parts.append(part)
        return Word("".join(parts), self._needs_a_shell)

    def _part(self, is_first: bool) -> str | None:
        shell = self._shell
        if self._take(rf"{shell.continuation}[ \t]*(?=\n\s|\Z)") and not is_first:
            return None
        if self._take(self._continuation):
            return ""
        if escape := self._take(shell.escape):
            return escape[0][-1]
        if self._take('"'):
            return self._double_quoted()
        if shell is _BASH and (quoted := self._take(r"\$'((?:[^'\\]|\\.)*)'")):
            raw = quoted[1].encode("latin-1", "backslashreplace")
            return codecs.decode(raw, "unicode_escape", "replace")
        if shell is not _CMD and self._take("'"):
            inner = "(?:[^']|'')*" if shell is _POWERSHELL else "[^']*"
            return self._closed(f"({inner})'", "'").replace("''", "'")
        if is_first and (opening := self._take("|".join(_CLOSING_QUOTES))):
            closing = _CLOSING_QUOTES[opening[0]]
            return self._closed(rf"((?s:.*?)){closing}(?!\S)", opening[0])
        if (expansion := self._expansion()) is not None:
            return expansion
        plain = self._take(r"\S" if is_first else r"[^\s|&;>]")
        return plain[0] if plain else None

    def _expansion(self) -> str | None:
        if self._take(r"(\$HOME|\$\{HOME\}|%USERPROFILE%|\$env:USERPROFILE)(?=[/\\])"):
            return "~"
        if expansion := self._take(self._shell.expansion):
            self._needs_a_shell = True
            return expansion[0]
        return None

    def _double_quoted(self) -> str:
        parts = []
        while True:
            if escape := self._take(self._shell.quoted_escape):
                parts.append(_POWERSHELL_ESCAPES.get(escape[0], escape[0][-1].strip("\n")))
            elif self._take('"'):
                return "".join(parts)
            else:
                parts.append(self._expansion() or self._closed(r'([^"\\$`%]+|(?s:.))', '"'))

    def _closed(self, pattern: str, quote: str) -> str:
        if not (match := self._take(pattern)):
            raise DecodescopeError(
                f"The command opens a quote ({quote}) and does not close it. Copy all of it."
            )
        return match[1]
