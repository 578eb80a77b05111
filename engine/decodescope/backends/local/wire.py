"""Messages between the client and the engine process: a JSON header, then raw table rows."""

import hashlib
import json
import struct
from typing import IO, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
from pydantic import BaseModel

from decodescope import __version__
from decodescope.errors import DecodescopeError
from decodescope.session.info import RunInfo
from decodescope.session.records import DTYPES, Rows

_LENGTH = struct.Struct("<I")
_GREETING = b"decodescope engine "


class Message(NamedTuple):
    kind: str
    body: Any
    rows: Rows


def version() -> str:
    """With a mark of the tables and settings, since builds between releases share a number."""
    layout = repr(([(name, dtype.descr) for name, dtype in DTYPES.items()], _layout_of(RunInfo)))
    return f"{__version__} ({hashlib.sha256(layout.encode()).hexdigest()[:8]})"


def _layout_of(annotation: Any) -> Any:
    """Every field's name, default and choices, however deep. It is the same on any Python."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [
            (name, repr(field.default), _layout_of(field.annotation))
            for name, field in annotation.model_fields.items()
        ]
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [layout for part in get_args(annotation) if (layout := _layout_of(part))]


def greet(stream: IO[bytes]) -> None:
    stream.write(b"\n" + _GREETING + version().encode() + b"\n")
    stream.flush()


def read_greeting(stream: IO[bytes]) -> str:
    """The engine's version. A login script on another host may print lines before it."""
    while line := stream.readline(1000):
        if line.startswith(_GREETING):
            return line.removeprefix(_GREETING).decode(errors="replace").strip()
    raise EOFError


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
    try:
        kind, body, counts = json.loads(_read(stream, length))
        rows = {
            table: np.frombuffer(_read(stream, count * DTYPES[table].itemsize), DTYPES[table])
            for table, count in counts.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DecodescopeError("The engine sent what is no message. Run again.") from error
    return Message(kind, body, rows)


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
