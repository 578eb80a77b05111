"""The rows of a JSON or JSON Lines file. A list, or a file of lines, is read a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_FILE_LENGTH, OnShareRead, read_text, text_blocks, text_lines
from decodescope.grammar.sources.documents import without_repeats
from decodescope.spec.prompt_sets.json_tables import json_rows
from decodescope.spec.prompt_sets.row import RowError, numbered

_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_BLANKS = re.compile(r"[ \t\n\r]*")
# A value that ends this close to the end of a block may go on in the next, as 1 does in 1e+5.
_MARGIN = 16


def json_file_rows(
    path: Path, is_named_json: bool, column: str | None, report: OnShareRead
) -> Iterator[tuple[str, Any]]:
    """Each of JSON and JSON Lines is often given the other's name."""
    start = next(filter(None, map(str.lstrip, text_blocks(path))), "")
    # In JSON Lines, a list on one line is one row: a conversation, or token ids.
    if start.startswith("[") and (is_named_json or re.match(r"\[\s*\n", start)):
        return numbered("item", _ListReader(path, report).items())
    first_lines = [_parse(line) for _, line in islice(filled_lines(path), 2)]
    has_row_first = not isinstance(first_lines[0], RowError)
    may_be_lines = not is_named_json or isinstance(first_lines[0], dict)
    lines = ((place, _parse(line)) for place, line in filled_lines(path, report))
    if len(first_lines) > 1 and has_row_first and may_be_lines:
        return lines
    is_one_line = len(first_lines) == 1
    whole = first_lines[0] if is_one_line else _parse(read_text(path, MAX_FILE_LENGTH))
    if isinstance(whole, RowError):
        if is_named_json:
            raise DecodescopeError(f"{path} {whole}")
        return lines
    rows = json_rows(whole, column)
    is_table = isinstance(whole, dict) and rows != [whole]
    return lines if is_one_line and not is_named_json and not is_table else numbered("item", rows)


def filled_lines(path: Path, report: OnShareRead | None = None) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each with its place."""
    for place, line in numbered("line", text_lines(path, report)):
        if not line.isspace():
            yield place, line.removesuffix("\n")


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        return RowError(f"is not JSON: {error.msg}, at {line}column {error.colno}.")
    except (ValueError, RecursionError) as error:
        return RowError(f"is not JSON: {str(error).rstrip('.')}.")


class _ListReader:
    """Parses the items of a file that is one list, and keeps only the text of the current one."""

    def __init__(self, path: Path, report: OnShareRead) -> None:
        self._path, self._blocks = path, text_blocks(path, report)
        self._text, self._at = "", 0
        # Where `_text` begins in the file, counted from 0.
        self._line = self._column = 0

    def items(self) -> Iterator[Any]:
        self._take("[")
        is_closed = self._take("]")
        while not is_closed:
            yield self._value()
            is_closed = self._take("]")
            if not is_closed and not self._take(","):
                raise self._error("Expecting ',' delimiter", self._at)
        if self._skip_blanks():
            raise self._error("Extra data", self._at)

    def _value(self) -> Any:
        self._skip_blanks()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated string")
                if not ((is_open or self._is_near_the_end(error.pos)) and self._read_more()):
                    raise self._error(error.msg, error.pos) from error
            except (ValueError, RecursionError) as error:
                cause = str(error).rstrip(".")
                raise DecodescopeError(f"{self._path} is not JSON: {cause}.") from error
            else:
                if not (self._is_near_the_end(end) and self._read_more()):
                    self._at = end
                    return value

    def _take(self, character: str) -> bool:
        is_next = self._skip_blanks() and self._text[self._at] == character
        self._at += is_next
        return is_next

    def _skip_blanks(self) -> bool:
        """Whether anything follows them."""
        while True:
            blanks = _BLANKS.match(self._text, self._at)
            assert blanks
            self._at = blanks.end()
            if self._at < len(self._text):
                return True
            if not self._read_more():
                return False

    def _is_near_the_end(self, position: int) -> bool:
        return position > len(self._text) - _MARGIN

    def _read_more(self) -> bool:
        """At least as much again as is unread, so that a long item is parsed only a few times."""
        unread, added = self._text[self._at :], ""
        while len(added) <= len(unread) and (block := next(self._blocks, "")):
            added += block
        if added:
            self._line, self._column = self._place_of(self._at)
            self._text, self._at = unread + added, 0
        return bool(added)

    def _place_of(self, position: int) -> tuple[int, int]:
        if line_count := self._text.count("\n", 0, position):
            return self._line + line_count, position - self._text.rfind("\n", 0, position) - 1
        return self._line, self._column + position

    def _error(self, cause: str, position: int) -> DecodescopeError:
        line, column = self._place_of(position)
        return DecodescopeError(
            f"{self._path} is not JSON: {cause}, at line {line + 1}, column {column + 1}."
        )
