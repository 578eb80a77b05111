"""Users' and models' text, and figures, made fit to show."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

_Run = TypeVar("_Run", str, bytes, list[int], list[bytes], tuple[int, ...])
ABSENT = "–"
CODE_SPAN = re.compile(r"(?<![\w`])`(.+?)`(?![\w`])")

# C0 and C1 controls, line separators, and the marks that reverse the text around them.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def visible(text: str, keep: str = "") -> str:
    """Spell out control characters, apart from those in `keep`."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text
    )


def show_spaces(text: str) -> str:
    """On one line, with every blank showing."""
    return visible(text).replace(" ", "·").replace("\xa0", "\\xa0")


def format_token(piece: bytes) -> str:
    """One token on one line, with its spaces and any part of a character showing."""
    return show_spaces(piece.decode(errors="backslashreplace"))


def quoted(text: str) -> str:
    """In backticks, unless it has some of its own, as a code fence does."""
    return f'"{text}"' if "`" in text else f"`{text}`"


def excerpt(text: str, length: int) -> str:
    """Its start and its end, which is where a prompt's template shows."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float | None) -> str:
    """Three significant digits."""
    if value is None or not math.isfinite(value):
        return ABSENT
    rounded = float(f"{value:.3g}")
    if rounded == 0:
        return "0"
    if abs(rounded) < 1e-4:
        return f"{rounded:.2e}"
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def format_duration(milliseconds: float | None) -> str:
    if milliseconds is None or not math.isfinite(milliseconds):
        return ABSENT
    if abs(milliseconds) >= 999.5:
        return f"{format_number(milliseconds / 1000)} s"
    if abs(milliseconds) >= 0.9995:
        return f"{format_number(milliseconds)} ms"
    # Anything finer is only what rounding left of a subtraction.
    return f"{format_number(round(milliseconds * 1000, 6))} µs"


def format_speed(slowdown: float) -> str:
    """A ratio of two times. Every view words it so, with a factor that is never under 1."""
    return f"{format_number(max(slowdown, 1 / slowdown))}× as {'slow' if slowdown > 1 else 'fast'}"


def format_percent(share: float | None) -> str:
    return ABSENT if share is None or math.isnan(share) else f"{format_number(share * 100)}%"


def format_narrow_percent(share: float | None) -> str:
    """For a table, in which many shares are tiny."""
    if share == 0:
        return "0"
    return "<0.1%" if share is not None and share < 0.001 else format_percent(share)


def format_bytes(byte_count: float) -> str:
    if byte_count >= 999.5e6:
        return f"{format_number(byte_count / 1e9)} GB"
    if byte_count >= 999.5e3:
        return f"{format_number(byte_count / 1e6)} MB"
    return f"{format_number(byte_count / 1e3)} kB"


def common_prefix_length(first: _Run, second: _Run) -> int:
    """By bisection, since comparing long prompts a character at a time takes seconds."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        is_same = first[low:middle] == second[low:middle]
        low, high = (middle, high) if is_same else (low, middle - 1)
    return low


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(excerpt(name, 60) for name in names[:most]) or "none") + more


@lru_cache(1024)
def plain_name(name: str) -> str:
    """A column's name, whatever its case and separators."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
