"""Rules for every file that decodescope reads as text, or writes."""

import gzip
import io
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from decodescope.errors import DecodescopeError

MAX_TEXT_LENGTH = 4_000_000
# Of a set of prompts. The ShareGPT file that serving benchmarks use has 673 MB.
MAX_FILE_LENGTH = 1_000_000_000
_BLOCK_LENGTH = 2**18

# It is told the share of a file that has been read.
OnShareRead = Callable[[float], None]


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~nobody/a` stays as it is if there is no such user, and is then not found."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for that user)


def read_text(path: Path, limit: int) -> str:
    with _opened(path) as (file, _):
        text = file.read(limit + 1)
    if len(text) > limit:
        raise over_the_limit(path, limit, "characters")
    return text


def text_blocks(path: Path, report: OnShareRead | None = None) -> Iterator[str]:
    """A file that may be too large to hold at once."""
    length = 0
    with _opened(path) as (file, raw):
        size = os.fstat(raw.fileno()).st_size
        while block := file.read(_BLOCK_LENGTH):
            if (length := length + len(block)) > MAX_FILE_LENGTH:
                raise over_the_limit(path, MAX_FILE_LENGTH, "characters")
            yield block
            if report and size:
                report(raw.tell() / size)


def text_lines(path: Path, report: OnShareRead | None = None) -> Iterator[str]:
    """The same, line by line. Each has its line break, if it had one."""
    begun: list[str] = []
    for block in text_blocks(path, report):
        *ended, rest = block.split("\n")
        for line in ended:
            yield "".join([*begun, line, "\n"])
            begun.clear()
        begun.append(rest)
    if last := "".join(begun):
        yield last


@contextmanager
def _opened(path: Path) -> Iterator[tuple[TextIO, BinaryIO]]:
    """As text, and the bytes on disk that it is read from."""
    try:
        with path.open("rb") as raw:
            unpacked = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            with io.TextIOWrapper(unpacked, encoding="utf-8-sig") as file:
                yield file, raw
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DecodescopeError(f"{path} is not a whole gzip file: {error}.") from error
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DecodescopeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def over_the_limit(path: Path, limit: int, unit: str) -> DecodescopeError:
    return DecodescopeError(f"{path} is over the limit of {limit:,} {unit}.")


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse a path that cannot or must not be written, before any work is done for it."""
    if not path.parent.is_dir():
        raise DecodescopeError(f"The folder {path.parent} does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise DecodescopeError(f"The folder {path.parent} is not writable. Choose another.")
    if path.exists() and not path.is_file():
        raise DecodescopeError(f"{path} is not a plain file. Choose another name.")
    if path.exists() and not overwrite:
        raise DecodescopeError(f"{path} already exists. Choose another name, or pass --overwrite.")


@contextmanager
def whole_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is completely written."""
    check_target(path, overwrite)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        if not overwrite:
            # Of two programs that want one name, only one can make it.
            path.touch(exist_ok=False)
        scratch.replace(path)
    except OSError as error:
        raise DecodescopeError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(text: str, path: Path, overwrite: bool) -> None:
    with whole_file(path, overwrite) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def is_gguf(path: Path) -> bool:
    """Ollama's blobs have no extension."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.is_file()
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False
