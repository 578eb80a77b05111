"""Reads when the requests of a trace arrived. Traces differ in their unit."""

import math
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


def is_timestamp_column(name: str) -> bool:
    return name.strip().lower().replace(" ", "_").replace("-", "_") in TIMESTAMP_COLUMNS


def read_timestamps(name: str, cells: list[Any], are_seconds: bool) -> list[float] | None:
    """In milliseconds from the earliest. None unless every cell is a time."""
    with suppress(ValueError, TypeError, OverflowError):
        numbers = [float(str(cell).replace(",", ".")) for cell in cells]
        unit = TIMESTAMP_COLUMNS[name] or _guess_unit(numbers, are_seconds)
        return _from_the_earliest(numbers, unit) if math.isfinite(sum(numbers)) else None
    with suppress(ValueError, OverflowError):
        moments = [datetime.fromisoformat(str(cell).strip()) for cell in cells]
        seconds = [one.replace(tzinfo=one.tzinfo or UTC).timestamp() for one in moments]
        return _from_the_earliest(seconds, 1000)
    return None


def _guess_unit(numbers: list[float], are_seconds: bool) -> float:
    """Mooncake's and AIPerf's are whole milliseconds, and those with fractions are seconds."""
    for least, unit in _EPOCHS:
        if min(numbers) >= least:
            return unit
    return 1000 if are_seconds or not all(number.is_integer() for number in numbers) else 1


def _from_the_earliest(numbers: list[float], unit: float) -> list[float]:
    earliest = min(numbers)
    return [(number - earliest) * unit for number in numbers]
