"""Reads a GGUF file's metadata. The `gguf` package takes seconds to do so for any vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            magic, version, _, count = _unpack(data, "4sIQQ")
            if magic != b"GGUF" or version not in (2, 3):
                raise ValueError
            return {_value(data, _STRING): _value(data, *_unpack(data, "I")) for _ in range(count)}
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, OverflowError, RecursionError, struct.error) as error:
        raise DecodescopeError(
            f"{path} is not a whole little-endian GGUF file of version 2 or 3. Download it again."
        ) from error


def architecture_and_context(metadata: dict[str, Any]) -> tuple[str | None, int | None]:
    architecture = metadata.get("general.architecture")
    return architecture, metadata.get(f"{architecture}.context_length")


def _unpack(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))


def _value(data: mmap.mmap, kind: int) -> Any:
    if kind == _STRING:
        (length,) = struct.unpack("<Q", data.read(8))
        if len(text := data.read(length)) < length:
            raise ValueError
        return text.decode(errors="replace")
    if kind != _ARRAY:
        return _unpack(data, _NUMBERS[kind])[0]
    kind, count = _unpack(data, "IQ")
    if kind in _NUMBERS:
        return _unpack(data, f"{count}{_NUMBERS[kind]}")
    return [_value(data, kind) for _ in range(count)]
