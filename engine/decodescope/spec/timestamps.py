"""Reads when the requests of a trace arrived. Where their unit or spelling is unclear, says why."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from decodescope.formatting import excerpt, plain_name

# Units, in milliseconds.
MILLISECONDS, SECONDS = 1.0, 1000.0
# Each with the unit that its name states.
TIMESTAMP_COLUMNS = {
    **dict.fromkeys(("timestamp_ms", "arrival_ms", "arrival_time_ms"), MILLISECONDS),
    **dict.fromkeys(("timestamp_s", "arrival_s"), SECONDS),
    **dict.fromkeys(("arrival_time", "arrived_at", "timestamp"), None),
}
# In ms, the Unix times from 2001 to 2286. Those of no two units overlap.
_FIRST_UNIX_MS, _LAST_UNIX_MS = 1e12, 1e13
_UNIX_UNITS = (SECONDS, MILLISECONDS, 1e-3, 1e-6)
# From 2009 to 2064.
_FIRST_SPREADSHEET_DAY, _LAST_SPREADSHEET_DAY = 40_000, 60_000
# Nobody replays requests that are this many seconds apart on average.
_GAP_OF_MILLISECONDS = 100
# Even in nanoseconds, this is thousands of years.
_NO_TIME = 1e21
_ROUNDED = re.compile(r"\s*\d([.,]\d{1,5})?E\+(09|[1-9]\d)\s*")
_NAME_THE_UNIT = "Name the column timestamp_s for seconds, or timestamp_ms for milliseconds."


class Timestamps(NamedTuple):
    # From the earliest. None for a cell that is not read.
    times_ms: list[float | None]
    # Why the file cannot be replayed, if some are not, and what to do about it.
    problem: str = ""


class _UnclearError(Exception):
    """Its message goes on from "In the column NAME,"."""


def is_timestamp_column(name: str) -> bool:
    return plain_name(name) in TIMESTAMP_COLUMNS


def read_timestamps(name: str, cells: list[Any], whole_number_unit: float | None) -> Timestamps:
    """`whole_number_unit` is that of the column `timestamp`, if the trace's format defines one."""
    try:
        times, dates = _numbers(name, cells), list(map(_seconds_of_a_date, cells))
        if are_dates := dates.count(None) < times.count(None):
            times = dates
        if None in times:
            # The file cannot be replayed in any unit, and the cell at fault is to be named.
            whole_number_unit = MILLISECONDS
        if known := [time for time in times if time is not None]:
            unit = SECONDS if are_dates else _unit(name, known, whole_number_unit)
            earliest = min(known)
            times = [None if time is None else (time - earliest) * unit for time in times]
    except _UnclearError as error:
        return Timestamps([None] * len(cells), f"In the column {name}, {error}")
    if None not in times:
        return Timestamps(times)
    cell = cells[times.index(None)]
    what = "an empty cell" if cell is None or not str(cell).strip() else excerpt(str(cell), 40)
    return Timestamps(
        times,
        f"The column {name} has {what}. Write all its cells as numbers, or all as dates such as "
        "2030-01-31 10:00:00.",
    )


def _seconds_of_a_date(cell: Any) -> float | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(cell).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _numbers(name: str, cells: list[Any]) -> list[float | None]:
    """With the decimal sign, a point or a comma, that the whole column bears out."""
    for cell in cells:
        if isinstance(cell, str) and _ROUNDED.fullmatch(cell):
            raise _UnclearError(
                f"{cell.strip()} has lost its last digits in a spreadsheet. Save the times again, "
                "with all their digits."
            )
    by_point = [_number(cell, decimal_sign=".", group_sign=",") for cell in cells]
    by_comma = [_number(cell, decimal_sign=",", group_sign=".") for cell in cells]
    if by_point == by_comma or by_point.count(None) != by_comma.count(None):
        return min(by_point, by_comma, key=lambda numbers: numbers.count(None))
    in_doubt = [
        str(cell).strip()
        for cell, one, other in zip(cells, by_point, by_comma, strict=True)
        if one != other
    ]
    # Programs write seconds as 1.250, and those are in no doubt unless they are out of order.
    could_be_groups = TIMESTAMP_COLUMNS[name] == MILLISECONDS or (
        _is_in_order(by_comma) and not _is_in_order(by_point)
    )
    if could_be_groups or any("," in cell for cell in in_doubt):
        raise _UnclearError(
            f"{excerpt(in_doubt[0], 40)} could have a decimal sign, or one that sets thousands "
            "apart. Write the times as plain numbers, such as 1500 or 1.5."
        )
    return by_point


def _number(cell: Any, decimal_sign: str, group_sign: str) -> float | None:
    if isinstance(cell, str):
        whole, sign, fraction = cell.strip().partition(decimal_sign)
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{group_sign}'\u2019\s]\d{{3}})+", whole):
            whole = re.sub(r"\D", "", whole)
        if group_sign in whole + fraction:
            return None
        cell = f"{whole}.{fraction}" if sign else whole
    with suppress(ValueError):
        number = float(str(cell))
        return number if abs(number) < _NO_TIME else None
    return None


def _is_in_order(numbers: list[float | None]) -> bool:
    known = [number for number in numbers if number is not None]
    return known == sorted(known)


def _unit(name: str, numbers: list[float], whole_number_unit: float | None) -> float:
    least, most = min(numbers), max(numbers)
    if stated := TIMESTAMP_COLUMNS[name]:
        if most * stated >= _LAST_UNIX_MS:
            raise _UnclearError(
                f"{most:.0f} is too large for the unit in that name. If the times are Unix times, "
                "name the column timestamp."
            )
        return stated
    if most * SECONDS >= _FIRST_UNIX_MS:
        for unit in _UNIX_UNITS:
            if least * unit >= _FIRST_UNIX_MS and most * unit < _LAST_UNIX_MS:
                return unit
        raise _UnclearError(
            f"the numbers from {least:.0f} to {most:.0f} are not Unix times of one unit. "
            f"{_NAME_THE_UNIT}"
        )
    if name != "timestamp":
        return SECONDS
    if not all(number.is_integer() for number in numbers):
        if least >= _FIRST_SPREADSHEET_DAY and most <= _LAST_SPREADSHEET_DAY:
            raise _UnclearError(
                f"numbers such as {least} could be a spreadsheet's dates, which count days. Write "
                "them as 2030-01-31 10:00:00; or, if they are seconds, name the column timestamp_s."
            )
        return SECONDS
    if whole_number_unit:
        return whole_number_unit
    if 0 < most - least < _GAP_OF_MILLISECONDS * (len(numbers) - 1):
        raise _UnclearError(
            f"the whole numbers from {least:.0f} to {most:.0f} could be seconds or milliseconds. "
            f"{_NAME_THE_UNIT}"
        )
    return MILLISECONDS
