"""What every kind of result says of itself: how it is saved, summarised and tabulated."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from decodescope.errors import DecodescopeError
from decodescope.export.columns import Columns
from decodescope.export.markdown import as_markdown
from decodescope.files import whole_file
from decodescope.presentation.blocks import Block
from decodescope.session.hdf5 import create_file, open_file, plain_dataset
from decodescope.session.target import check_room, check_session_target
from decodescope.session.writer import HEADER_BYTES

R = TypeVar("R")
M = TypeVar("M", bound=BaseModel)


class Headline(NamedTuple):
    """A result in a list of them."""

    started: datetime
    title: str
    details: list[str]


class ResultKind(ABC, Generic[R]):
    """All that the commands, the API and the window need of a result, so that they take any.

    1. `read` and `write` are its file.
    2. `headline`, `blocks` and `as_json` are its reports, from which the Markdown follows.
    3. `tables` and `trace_writer` are its exports.
    """

    name: str
    # The `format` attribute of its files. Once released, it never changes.
    format_name: str
    result_type: type[R]

    @abstractmethod
    def read(self, path: Path) -> R: ...

    @abstractmethod
    def write(self, result: R, path: Path, overwrite: bool) -> None: ...

    @abstractmethod
    def headline(self, result: R) -> Headline: ...

    @abstractmethod
    def blocks(self, result: R) -> Iterator[Block]:
        """Its report, for people."""

    @abstractmethod
    def as_json(self, result: R) -> dict[str, Any]:
        """Its report, for programs."""

    @abstractmethod
    def tables(self) -> Mapping[str, Callable[[R], Columns]]:
        """What it can be exported as, by name. The first is the default."""

    def columns(self, result: R, table: str | None) -> Columns:
        tables = self.tables()
        if table is not None and table not in tables:
            raise DecodescopeError(f"There is no table {table}. Choose from: {', '.join(tables)}.")
        return tables[table or next(iter(tables))](result)

    def markdown(self, result: R) -> str:
        started, title, _ = self.headline(result)
        return as_markdown(
            f"decodescope: {title} ({started:%Y-%m-%d %H:%M %Z})", self.blocks(result)
        )

    def write_markdown(self, result: R, path: Path, overwrite: bool) -> None:
        with whole_file(path, overwrite) as scratch:
            scratch.write_text(self.markdown(result), encoding="utf-8")

    def trace_writer(self) -> Callable[[R, Path, bool], None] | None:
        """For a kind that has a timeline."""
        return None


class JsonKind(ResultKind[M]):
    """A kind whose result is a pydantic model, saved as its JSON with a digest.

    A field that is added later needs a default, so that earlier files still open.
    """

    def read(self, path: Path) -> M:
        with open_file(path) as file:
            dataset = plain_dataset(file, "result", chunked=False)
            data = dataset[: path.stat().st_size // dataset.dtype.itemsize].tobytes()
            if hashlib.sha256(data).hexdigest().encode() != file.attrs["sha256"]:
                raise ValueError("its contents do not match their digest")
            return self.result_type.model_validate_json(data)

    def write(self, result: M, path: Path, overwrite: bool) -> None:
        check_session_target(path, overwrite)
        data = result.model_dump_json().encode()
        check_room(path, 0, HEADER_BYTES + len(data))
        with whole_file(path, overwrite) as scratch, create_file(scratch, self.format_name) as file:
            file.attrs["sha256"] = np.bytes_(hashlib.sha256(data).hexdigest())
            file["result"] = np.frombuffer(data, np.uint8)

    def as_json(self, result: M) -> dict[str, Any]:
        return result.model_dump(mode="json")
