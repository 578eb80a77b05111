"""Creates and opens our HDF5 files, which may be someone else's, damaged or left unclosed."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from decodescope.errors import DecodescopeError, first_line
from decodescope.session.layout import FORMAT_VERSION

# HDF5's superblock: signature, version, the flags that a writer clears on closing, and file size.
_SUPERBLOCK = struct.Struct("<8sB2xB16xQ")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    try:
        # Reading a pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise DecodescopeError(f"{path} is not a plain file.")
        with path.open("rb") as raw:
            head = raw.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size)
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    signature, version, unclosed, full_size = _SUPERBLOCK.unpack(head)
    if signature != _SIGNATURE or version != 3:
        raise DecodescopeError(f"{path} is not a decodescope session.")
    try:
        # An unclosed file opens only in SWMR mode, which hangs or reads zeros past a cut.
        if path.stat().st_size < full_size:
            raise ValueError("it is cut short")
        with h5py.File(path, "r", swmr=bool(unclosed), locking=False) as file:
            _check_format(file, path)
            yield file
    except (
        OSError,
        KeyError,
        ValueError,
        TypeError,
        RuntimeError,
        IndexError,
        OverflowError,
    ) as error:
        raise DecodescopeError(
            f"{path} is damaged: {first_line(error)}. Use another copy, or run it again."
        ) from error


def create_file(path: Path, name: str) -> h5py.File:
    """In a layout that HDF5 1.10 reads, and whose own structures have checksums."""
    file = h5py.File(path, "x", libver=("v110", "v110"))
    file.attrs["format"] = np.bytes_(name)
    file.attrs["format_version"] = FORMAT_VERSION
    return file


def format_name(file: h5py.File) -> str:
    name = file.attrs.get("format")
    return name.decode(errors="replace") if isinstance(name, bytes) else ""


def _check_format(file: h5py.File, path: Path) -> None:
    if not format_name(file).startswith("decodescope "):
        raise DecodescopeError(f"{path} is not a decodescope session.")
    if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
        raise DecodescopeError(
            f"{path} has session format {version}, and this decodescope reads up to "
            f"{FORMAT_VERSION}. Upgrade decodescope."
        )


def plain_dataset(file: h5py.File, name: str, chunked: bool) -> h5py.Dataset:
    """A dataset stored plainly in this file. h5py would follow links into other files."""
    if not name.isidentifier() or not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name} is missing")
    node = file[name]
    if (
        not isinstance(node, h5py.Dataset)
        or node.is_virtual
        or node.external
        or node.id.get_create_plist().get_nfilters()
        # Values of varying length lie elsewhere in the file.
        or node.dtype.hasobject
        or node.dtype.itemsize != node.id.get_type().get_size()
        or node.ndim != 1
        # HDF5 would allocate a whole chunk, whatever size the file declares for it.
        or bool(node.chunks) != chunked
    ):
        raise ValueError(f"{name} is not stored as a session stores it")
    return node
