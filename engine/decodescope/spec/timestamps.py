"""Reads when the requests of a trace arrived. Traces differ in their unit."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

# Each with its unit in milliseconds, where its name tells that.
TIMESTAMP_COLUMNS = {
    **dict.fromkeys(("timestamp_ms", "arrival_ms", "arrival_time_ms"), 1),
    **dict.fromkeys(("timestamp_s", "arrival_s", "arrival_time", "arrived_at"), 1000),
    "timestamp": None,
}
# The least of the times since 1970 in each unit, with that unit in milliseconds.
_EPOCHS = ((1e18, 1e-6), (1e15, 1e-3), (1e12, 1), (1e9, 1000))
# From 2009 to 2064.
_SPREADSHEET_DAYS = 40_000, 60_000
# Even in nanoseconds, this is thousands of years.
_NO_TIME = 1e21


def is_timestamp_column(name: str) -> bool:
    return name.strip().lower().replace(" ", "_").replace("-", "_") in TIMESTAMP_COLUMNS


def read_timestamps(name: str, cells: list[Any], are_seconds: bool) -> list[float | None]:
    """In milliseconds from the earliest. None for a cell that is no time, or not one like most."""
    numbers, dates = list(map(_number, cells)), list(map(_seconds_of_a_date, cells))
    are_dates = dates.count(None) < numbers.count(None)
    times = dates if are_dates else numbers
    if not (known := [time for time in times if time is not None]):
        return times
    if not are_dates and not TIMESTAMP_COLUMNS[name] and _could_be_days(known):
        return [None] * len(times)
    unit = 1000 if are_dates else TIMESTAMP_COLUMNS[name] or _guess_unit(known, are_seconds)
    earliest = min(known)
    return [None if time is None else (time - earliest) * unit for time in times]


def _number(cell: Any) -> float | None:
    with suppress(ValueError):
        number = float(str(cell).replace(",", "."))
        return number if abs(number) < _NO_TIME else None
    return None


def _seconds_of_a_date(cell: Any) -> float | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(cell).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _could_be_days(numbers: list[float]) -> bool:
    """A spreadsheet's dates, once their format is lost, look like seconds but count days."""
    first, last = _SPREADSHEET_DAYS
    has_fractions = not all(number.is_integer() for number in numbers)
    return has_fractions and first <= min(numbers) and max(numbers) <= last


def _guess_unit(numbers: list[float], are_seconds: bool) -> float:
    """Mooncake's and AIPerf's are whole milliseconds, and those with fractions are seconds."""
    for least, unit in _EPOCHS:
        if min(numbers) >= least:
            return unit
    return 1000 if are_seconds or not all(number.is_integer() for number in numbers) else 1
