"""GBNF for the integers that a schema's bounds allow."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# Where a bound is missing, llama.cpp allows 16 digits.
_LARGEST = 10**16 - 1


def bounded_integer(schema: Mapping[str, Any]) -> str:
    """A rule's alternatives. Raises ValueError if no integer is within the bounds."""
    low = max(
        math.ceil(schema.get("minimum", -_LARGEST)),
        math.floor(schema.get("exclusiveMinimum", -_LARGEST - 1)) + 1,
    )
    high = min(
        math.floor(schema.get("maximum", _LARGEST)),
        math.ceil(schema.get("exclusiveMaximum", _LARGEST + 1)) - 1,
    )
    if low > high:
        raise ValueError("no integer is within the schema's bounds")
    negative = " | ".join(_naturals(max(1, -high), -low))
    return " | ".join([*([f'"-" ({negative})'] if negative else []), *_naturals(max(0, low), high)])


def _naturals(low: int, high: int) -> Iterator[str]:
    """Each is some fixed digits, a range of one digit, and then digits that are free."""
    while low <= high:
        free = 0
        while low and low % (size := 10 ** (free + 1)) == 0 and low + size - 1 <= high:
            free += 1
        fixed, first = divmod(low // 10**free, 10)
        count = min(10 - first, (high - low + 1) // 10**free)
        parts = [f'"{fixed}"'] * bool(fixed) + [f"[{first}-{first + count - 1}]"]
        yield " ".join(parts + ["[0-9]"] * free)
        low += count * 10**free
