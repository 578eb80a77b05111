"""The texts of a session's requests, with whatever they have in common stored once.

Each turn of a conversation repeats all the earlier ones. So a text is cut into pieces, at places
that depend only on the bytes just before them, and no piece is stored twice.
"""

from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from decodescope.session.disk_rows import DiskRows
from decodescope.session.records import DTYPES, Rows, Table

_MAX_TEXT_BYTES = 500_000_000
_SHORTEST_PIECE, _LONGEST_PIECE = 1024, 8192
# About one place in 1,024 has eight bytes whose hash is below this.
_HASH_FACTOR, _CUT_BELOW = np.uint64(0x9E3779B97F4A7C15), np.uint64(2**54)
# A text that repeats itself may have no such place, but each of its messages has this.
_ROLE = np.uint64(int.from_bytes(b'"role"', "little"))
# Past so many, the writer starts afresh, so that its memory stays flat.
_MOST_REMEMBERED = 100_000


class TextWriter:
    def __init__(self) -> None:
        # Where each piece starts, by its digest; and each text, by the one before and that start.
        self._starts: dict[bytes, int] = {}
        self._texts: dict[tuple[int, int], int] = {}
        self._new_texts: list[tuple[int, int, int]] = []
        self._new_bytes = bytearray()
        self._text_count = self._byte_count = 0

    def add(self, data: bytes) -> int:
        """Its number, which holds once the new rows are in the session."""
        if len(self._texts) > _MOST_REMEMBERED:
            self._starts, self._texts = {}, {}
        text = 0
        for piece in _pieces(data):
            start = self._starts.setdefault(
                blake2b(piece, digest_size=16).digest(), self._byte_count
            )
            if start == self._byte_count:
                self._new_bytes += piece
                self._byte_count += len(piece)
            if (text, start) not in self._texts:
                self._new_texts.append((text, start, len(piece)))
                self._text_count += 1
                self._texts[text, start] = self._text_count
            text = self._texts[text, start]
        return text

    def new_rows(self) -> Rows:
        rows = {
            "texts": np.array(self._new_texts, DTYPES["texts"]),
            "text_bytes": np.frombuffer(self._new_bytes, DTYPES["text_bytes"]),
        }
        self._new_texts, self._new_bytes = [], bytearray()
        return rows


def _pieces(data: bytes) -> Iterator[bytes]:
    start = 0
    if len(data) > _SHORTEST_PIECE:
        words: Table = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        is_cut = (words * _HASH_FACTOR < _CUT_BELOW) | (words >> np.uint64(16) == _ROLE)
        cuts = np.append(np.flatnonzero(is_cut) + 8, len(data))
        while start + _SHORTEST_PIECE < len(data):
            end = min(int(cuts[cuts.searchsorted(start + _SHORTEST_PIECE)]), start + _LONGEST_PIECE)
            yield data[start:end]
            start = end
    if start < len(data):
        yield data[start:]


def text_sizes(texts: Table) -> Table:
    """By number. Raises ValueError unless the rows are such as the writer makes."""
    before, sizes = np.append(0, texts["before"]), np.append(0, texts["length"]).astype(np.int64)
    if (before[1:] > np.arange(len(texts))).any() or (
        sizes[before[before > 0]] < _SHORTEST_PIECE
    ).any():
        raise ValueError("its texts are not stored as a session stores them")
    # Each round doubles how many pieces a size covers.
    while before.any():
        sizes, before = sizes + sizes[before], before[before]
    if sizes.max() > _MAX_TEXT_BYTES:
        raise ValueError("one of its texts has no end")
    return sizes


def read_text(texts: Table, text_bytes: DiskRows | Table, text: int) -> bytes:
    # From its end to its start. Pieces that lie side by side are read together.
    spans: list[list[int]] = []
    while text:
        text, start, length = texts[text - 1].item()
        if spans and spans[-1][0] == start + length:
            spans[-1][0] = start
        else:
            spans.append([start, start + length])
    return b"".join(text_bytes[start:end].tobytes() for start, end in reversed(spans))
