"""What differs between two texts of a grammar."""

from difflib import unified_diff

_MAX_WIDTH = 200


def grammar_diff(before: str, after: str, most: int = 2000) -> list[str]:
    """The lines of a unified diff to read, with what is too long for that left out."""
    lines = list(unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2))[2:]
    shown = [line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}…" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"… and {len(lines) - most:,} more lines")
    return shown
