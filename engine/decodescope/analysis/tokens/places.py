"""Names the place in the output at which each token was chosen."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise

import numpy as np

from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.analysis.tokens.json_paths import JsonPaths
from decodescope.formatting import format_token
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.grammar.structural_tags import StructuralTags, parse_structural_tags
from decodescope.session.session import Session

_SPAN_TOKENS = 6
_LINE_END = ord("\n")


def span_places(pieces: list[bytes]) -> list[str]:
    """A few tokens at a time, and never across a line's end."""
    line_ends = [index for index, piece in enumerate(pieces, 1) if _LINE_END in piece]
    starts: list[int] = []
    for line_start, line_end in pairwise([0, *line_ends, len(pieces)]):
        starts += range(line_start, line_end, _SPAN_TOKENS)
    places: list[str] = []
    for start, end in pairwise([*starts, len(pieces)]):
        places += [format_token(b"".join(pieces[start:end]))] * (end - start)
    return places


def tag_places(tags: StructuralTags, pieces: list[bytes]) -> list[str]:
    places, starts = ["(free text)"] * len(pieces), list(accumulate(map(len, pieces), initial=0))
    paths = JsonPaths()
    for call in tags.calls(b"".join(pieces)):
        first, end = (bisect_left(starts, byte, hi=len(pieces)) for byte in (call.start, call.end))
        places[first:end] = ["(tag)"] * (end - first)
        first, end = (
            bisect_left(starts, byte, hi=len(pieces)) for byte in (call.json_start, call.json_end)
        )
        overhang = pieces[first - 1][call.json_start - starts[first - 1] :]
        places[first:end] = paths.of([overhang, *pieces[first:end]])[1:]
    return places


def held_pieces(session: Session, request: int, pieces: list[bytes]) -> tuple[int, list[bytes]]:
    """How many of an output's first tokens were chosen before its grammar held, and the rest.

    The rest begins with one more piece: what the last of those tokens had past that point.
    """
    grammar = session.grammar_of(request)
    if not grammar or not grammar.after:
        # A server's reasoning ends with the last token that lies wholly within it.
        length = reasoning_lengths(session)[request]
        free = bisect_right(list(accumulate(map(len, pieces))), length) if length else 0
        return free, [b"", *pieces[free:]]
    if (start := grammar.start_in(output := b"".join(pieces))) is None:
        return len(pieces), [b""]
    ends = list(accumulate(map(len, pieces)))
    free = bisect_left(ends, start) + 1
    return free, [output[start : ends[free - 1]], *pieces[free:]]


def token_places(session: Session, tokens: slice = slice(None)) -> list[str]:
    """One for each of these rows of the session's tokens."""
    first, end, _ = tokens.indices(len(session.tokens))
    if (first, end) != (0, len(session.tokens)):
        return _places(session, first, end)
    if token_places not in session.memo:
        session.memo[token_places] = _places(session, first, end)
    return list(session.memo[token_places])


def _places(session: Session, first: int, end: int) -> list[str]:
    places, paths = np.empty(max(0, end - first), object), JsonPaths()
    requests = np.flatnonzero(np.bincount(session.tokens["request"][first:end])).tolist()
    for request in requests:
        own = session.tokens_by_request[request]
        start, stop = own.searchsorted((first, end)).tolist()
        places[own[start:stop] - first] = _output_places(session, request, start, stop, paths)
    return list(places.tolist())


def _output_places(
    session: Session, request: int, start: int, stop: int, paths: JsonPaths
) -> list[str]:
    """Those of an output's tokens from `start` to `stop`."""
    grammar = session.grammar_of(request)
    if session.info.spec.grammar and not grammar:
        return ["(no grammar)"] * (stop - start)
    # A JSON path depends on all the text before it, and so does where a grammar starts.
    skipped = start if grammar and (grammar.format in JSON_FORMATS or grammar.after) else 0
    pieces = session.pieces(session.output_ids(request)[start - skipped : stop])
    free, held = held_pieces(session, request, pieces)
    if grammar and grammar.format == "json":
        places = paths.of(held)[1:]
    elif grammar and grammar.format == "structural_tag":
        places = tag_places(parse_structural_tags(grammar.text), held)[1:]
    else:
        free = max(free, skipped) if grammar and grammar.after else skipped
        places = span_places(pieces[free:])
    return (["(reasoning)"] * free + places)[skipped:]
