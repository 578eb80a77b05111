"""Finds where a model's reasoning ends, if the server left it in the text."""

from decodescope.grammar.thinking_blocks import THINKING_BLOCKS

_MARKERS = [(opening.encode(), closing.encode()) for opening, closing in THINKING_BLOCKS.items()]


def inline_reasoning_length(text: bytes) -> int:
    """In bytes. A chat template may have opened the block, so that only its end is in the text."""
    for opening, closing in _MARKERS:
        before, is_closed, after = text.partition(closing)
        if before.lstrip().startswith(opening):
            return len(before) + len(is_closed)
        # An answer that speaks of the markers has both, or has this one amid a sentence.
        is_mentioned = opening in before or (before[-1:] in b" `'\"" and after[:1] not in b"\n{[")
        if is_closed and not (before and is_mentioned) and not before.lstrip().startswith(b"{"):
            return len(before) + len(closing)
    return 0
