"""Messages between the client and the engine process: a JSON header, then raw table rows."""

import json
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from decodescope.records import DTYPES, Rows

_LENGTH = struct.Struct("<I")


class Message(NamedTuple):
    kind: str
    body: Any
    rows: Rows


def send(stream: IO[bytes], kind: str, body: Any = None, rows: Rows | None = None) -> None:
    rows = rows or {}
    counts = {table: len(values) for table, values in rows.items()}
    header = json.dumps([kind, body, counts]).encode()
    payload = [values.tobytes() for values in rows.values()]
    stream.write(b"".join([_LENGTH.pack(len(header)), header, *payload]))
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    """The next message. Raises EOFError once the other side has gone."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    kind, body, counts = json.loads(_read(stream, length))
    rows = {
        table: np.frombuffer(_read(stream, count * DTYPES[table].itemsize), DTYPES[table])
        for table, count in counts.items()
    }
    return Message(kind, body, rows)


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
