"""Reads a GGUF file's header. The `gguf` package takes seconds to do so for any vocabulary."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError

_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# GGUF's types of number, as `struct` spells them.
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


class GgufTensor(NamedTuple):
    name: str
    elements: int
    ggml_type: int
    # From the start of the weights.
    offset: int


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[GgufTensor]
    # The bytes that the file holds after its header.
    weight_bytes: int

    @property
    def architecture(self) -> str | None:
        return self.metadata.get("general.architecture")

    @property
    def context_length(self) -> int | None:
        return self.metadata.get(f"{self.architecture}.context_length")


def read_gguf_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _header(data)
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    except (
        ValueError,
        LookupError,
        TypeError,
        ArithmeticError,
        RecursionError,
        struct.error,
    ) as error:
        raise DecodescopeError(
            f"{path} is not a whole little-endian GGUF file of version 2 or 3. Download it again."
        ) from error


def _header(data: mmap.mmap) -> GgufHeader:
    magic, version, tensor_count, key_count = _unpack(data, "4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        raise ValueError
    metadata = {_value(data, _STRING): _value(data, *_unpack(data, "I")) for _ in range(key_count)}
    tensors = [_tensor(data) for _ in range(tensor_count)]
    padding = -data.tell() % metadata.get("general.alignment", 32)
    return GgufHeader(metadata, tensors, len(data) - data.tell() - padding)


def _tensor(data: mmap.mmap) -> GgufTensor:
    name = _value(data, _STRING)
    (dimensions,) = _unpack(data, "I")
    *shape, ggml_type, offset = _unpack(data, f"{dimensions}QIQ")
    return GgufTensor(name, math.prod(shape), ggml_type, offset)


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
    if kind != _STRING:
        return [_value(data, kind) for _ in range(count)]
    # A vocabulary has hundreds of thousands.
    texts, end, length_at = [], data.tell(), _LENGTH.unpack_from
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + length_at(data, end)[0]
        texts.append(data[start:end].decode("utf-8", "replace"))
    data.seek(end)
    return texts
