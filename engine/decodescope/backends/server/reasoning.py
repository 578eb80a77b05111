"""Finds where a model's reasoning ends, if the server left it in the text."""

from decodescope.grammar.thinking_blocks import THINKING_BLOCKS

_MARKERS = [(opening.encode(), closing.encode()) for opening, closing in THINKING_BLOCKS.items()]


def inline_reasoning_length(text: bytes) -> int:
    """In bytes. A chat template may have opened the block, so that only its end is in the text."""
    for opening, closing in _MARKERS:
        before, is_closed, _ = text.partition(closing)
        if before.lstrip().startswith(opening):
            return len(before) + len(is_closed)
        # An answer that speaks of the markers has both, and one in JSON begins with a bracket.
        if is_closed and opening not in before and not before.lstrip().startswith(b"{"):
            return len(before) + len(closing)
    return 0
