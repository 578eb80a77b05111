"""One row of a file, which remembers the columns that were used."""

import ast
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from decodescope.formatting import plain_name
from decodescope.protocols.known import protocol_of

# They hold a request, or some of its settings, and their keys count as the row's own columns.
_HOLD_A_REQUEST = ("body", "request", "params", "payload", "row")
ENVELOPES = (*_HOLD_A_REQUEST, "extra_body", "options", "sampling_params", "parameters")
_BOOL = TypeAdapter(bool)


class RowError(Exception):
    """Its message goes on from "Row 3 of FILE"."""


class NoUserTextError(RowError):
    """A conversation with nothing to answer. Scraped data sets have some, which are left out."""


class Row:
    def __init__(self, columns: dict[str, Any]) -> None:
        self.cells: dict[str, Any] = {}
        self.used: set[str] = set()
        # What was left out of a column that was used.
        self.left_out: list[str] = []
        self._spellings: dict[str, str] = {}
        self._add(columns)

    def _add(self, columns: dict[str, Any]) -> None:
        envelopes = []
        for spelling, value in columns.items():
            name = plain_name(spelling)
            if name in ENVELOPES and isinstance(value, dict):
                envelopes.append(value)
            # pandas writes NaN for an empty cell.
            elif value is None or value != value:
                continue
            elif name not in self.cells:
                self.cells[name], self._spellings[name] = value, spelling
            elif value != self.cells[name]:
                self.left_out.append(f"a second {name}")
        for envelope in envelopes:
            self._add(envelope)

    def has(self, name: str) -> bool:
        return name in self.cells and not is_blank(self.cells[name])

    def take(self, *names: str) -> Any:
        """The first of these cells that is filled, or None."""
        for name in names:
            if self.has(name):
                self.used.add(name)
                return self.cells[name]
        return None

    @property
    def unused(self) -> list[str]:
        names = (name for name in self.cells if name not in self.used and self.has(name))
        return [*(self._spellings[name].strip() for name in names), *self.left_out]


def request_in(columns: dict[str, Any]) -> dict[str, Any]:
    """A line of a log or of a batch file holds the request in one of its columns."""
    inner = (columns[name] for name in _HOLD_A_REQUEST if isinstance(columns.get(name), dict))
    return next(inner, columns)


def in_common_form(columns: dict[str, Any], url: str, is_of_a_set: bool = False) -> dict[str, Any]:
    """With its request as its protocol reads it, if that can be told."""
    request = request_in(columns)
    protocol = protocol_of(request, url)
    if not protocol or (is_of_a_set and protocol.is_ruled_out_by(request)):
        return columns
    common = protocol.read_request(request)
    if request is columns:
        return common
    return {name: common if value is request else value for name, value in columns.items()}


def numbered(noun: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file."""
    return ((f"{noun} {number}", row) for number, row in enumerate(rows, 1))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def unpacked(value: Any) -> Any:
    """A list or an object that a cell spells as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                items = json.loads(json.dumps(parse(value.strip())))
                if all(isinstance(item, str | dict | list) for item in items):
                    return items
    return value


def flag(row: Row, name: str) -> bool | None:
    """A column named raw may as well hold a data set's text, and is then left unused."""
    if not row.has(name):
        return None
    try:
        value = _BOOL.validate_python(str(row.cells[name]).strip().removesuffix(".0"))
    except ValidationError as error:
        if name == "raw" and len(str(row.cells[name])) > 10:
            return None
        raise RowError(f"should have true or false as its {name}.") from error
    row.used.add(name)
    return value
