"""Marks the words in which two outputs differ."""

import re
from difflib import SequenceMatcher

from decodescope.formatting import common_prefix_length, excerpt
from decodescope.presentation.blocks import Span

_WORDS = re.compile(r"\w+|\s+|.")
# Of a text that is cut short: the most characters of one stretch, and of the whole.
_STRETCH, _WHOLE = 300, 1200


def mark_differences(before: str, after: str) -> tuple[list[Span], list[Span]]:
    """Each text in stretches, of which those that the other lacks are marked."""
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    start = common_prefix_length(old, new)
    left, right = [Span("".join(old[:start]), False)], [Span("".join(new[:start]), False)]
    old, new = old[start:], new[start:]
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old, new
    ).get_opcodes():
        removed, added = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
        # A space that two unlike phrases share would only break their marks up.
        is_marked = kind != "equal" or (removed == " " and old[old_end:] != new[new_end:])
        _append(left, Span(removed, is_marked))
        _append(right, Span(added, is_marked))
    return [span for span in left if span.text], [span for span in right if span.text]


def cut_short(spans: list[Span]) -> list[Span]:
    """For a terminal or a page."""
    kept: list[Span] = []
    for span in spans:
        if sum(len(earlier.text) for earlier in kept) >= _WHOLE:
            return [*kept, Span("…", False)]
        kept.append(span._replace(text=excerpt(span.text, _STRETCH)))
    return kept


def _append(spans: list[Span], span: Span) -> None:
    if spans[-1].is_marked == span.is_marked:
        spans[-1] = span._replace(text=spans[-1].text + span.text)
    elif span.text:
        spans.append(span)
