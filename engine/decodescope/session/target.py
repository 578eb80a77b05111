"""Whether a session can be written to a path: nobody else is writing it, and there is room."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from decodescope.errors import DecodescopeError
from decodescope.files import check_target
from decodescope.session.reader import is_being_written

# Other programs write to the disk too, between our check and our write.
_RESERVE_BYTES = 32_000_000
_BLOCK_BYTES = 2**20


def check_session_target(path: Path, overwrite: bool) -> None:
    check_target(path, overwrite)
    if is_being_written(path):
        raise _taken(path)
    check_room(path, 0, 1)


@contextmanager
def claimed(path: Path, overwrite: bool) -> Iterator[None]:
    """Keeps other runs from the name, also while the model loads and there is no file yet."""
    check_session_target(path, overwrite)
    name = hashlib.sha256(os.fsencode(path.name.lower())).hexdigest()[:16]
    lock = FileLock(lock_file := path.with_name(f".{name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise _taken(path) from error
    except OSError as error:
        raise DecodescopeError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        # On Windows the library removes it.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def check_room(path: Path, size: int, growth: int, reserve: int = _RESERVE_BYTES) -> None:
    """HDF5 crashes the process when a write fails, so the same write is tried without it first.

    A quota or a limit on a file's size shows in no count of free space.
    """
    if shutil.disk_usage(path.parent).free < growth + reserve:
        raise DecodescopeError(f"The disk that holds {path} is full. Free some space.")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            # Windows would fill the gap, and has no limit on a file's size.
            trial.seek(0 if sys.platform == "win32" else size)
            for start in range(0, growth, _BLOCK_BYTES):
                trial.write(bytes(min(_BLOCK_BYTES, growth - start)))
    except OSError as error:
        raise DecodescopeError(
            f"Cannot write more to {path}: {error.strerror}. Free some space, or raise the limit."
        ) from error


def _taken(path: Path) -> DecodescopeError:
    return DecodescopeError(f"Another run is writing {path}. Choose another name.")
