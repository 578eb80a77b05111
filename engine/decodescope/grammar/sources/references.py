"""Copies into a schema what it refers to in the files beside it, since engines read no files."""

import copy
import re
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from decodescope.errors import GrammarError
from decodescope.grammar.schema import embedded_names, is_schema, last_name, pointed_at, subschemas
from decodescope.grammar.sources.documents import read_document
from decodescope.grammar.sources.wrappers import unwrap

_MAX_COPIES = 10_000
# Left in a copy, these would make its references lead elsewhere, or be copied twice.
_OF_A_FILE = ("$id", "$schema", "$defs", "definitions")


def with_references(schema: Any, file: Path) -> Any:
    """`schema` is what `file` holds. One that refers to no file comes back unchanged."""
    return _Bundle(file.resolve(), schema).whole()


def part_of(file: Path, pointer: str) -> Any:
    """One schema of the many in a file, with all that it refers to."""
    return _Bundle(file.resolve(), {"$ref": f"#{pointer}"}, is_whole_file=False).whole()


class _Bundle:
    def __init__(self, file: Path, schema: Any, is_whole_file: bool = True) -> None:
        self._root, self._file = copy.deepcopy(schema), file
        # References into this file lead into the root itself.
        self._root_file = file if is_whole_file else None
        self._embedded = embedded_names(schema)
        self._read = cache(read_document)
        self._references: dict[tuple[Path, str], str] = {}
        self._copies: dict[str, Any] = {}
        self._waiting: list[tuple[Any, Path]] = []

    def whole(self) -> Any:
        root, source = self._root, self._file
        if not isinstance(root, dict):
            return root
        if root.keys() - {"$schema"} == {"$ref"} and (target := self._target(root, source)):
            # A schema that only points to another is that other.
            self._root = root = self._copy(*target)
            self._references[target], source, self._root_file = "#", target[0], None
        self._waiting.append((root, source))
        while self._waiting:
            schema, file = self._waiting.pop()
            for part in subschemas(schema):
                if target := self._target(part, file):
                    part["$ref"] = self._reference_to(*target)
        if self._copies:
            root["$defs"] = root.get("$defs", {}) | self._copies
        return root

    def _target(self, part: dict[str, Any], file: Path) -> tuple[Path, str] | None:
        """None where the reference is to stay as it is."""
        if not isinstance(reference := part.get("$ref"), str):
            return None
        address, _, fragment = reference.partition("#")
        if not address:
            return None if file == self._root_file else (file, fragment)
        if file == self._root_file and last_name(address) in self._embedded:
            return None
        if ":" in address or PureWindowsPath(unquote(address)).anchor:
            return None
        target = (file.parent / unquote(address).replace("\0", "")).resolve()
        return (target, fragment) if target.is_file() else None

    def _reference_to(self, file: Path, fragment: str) -> str:
        if file == self._root_file:
            return f"#{fragment}"
        if (file, fragment) not in self._references:
            if len(self._copies) == _MAX_COPIES:
                raise GrammarError(f"{self._file} is over the limit of {_MAX_COPIES:,} references.")
            name = re.sub(r"\W", "_", fragment.rpartition("/")[2] or file.stem, flags=re.ASCII)
            if name in self._copies or name in self._root.get("$defs", ()):
                name += f"-{len(self._copies)}"
            self._copies[name] = self._copy(file, fragment)
            self._references[file, fragment] = f"#/$defs/{name}"
            self._waiting.append((self._copies[name], file))
        return self._references[file, fragment]

    def _copy(self, file: Path, fragment: str) -> Any:
        document = self._read(file)
        schema = pointed_at(document, fragment)
        if (not fragment or schema is None) and (inner := unwrap(document)):
            schema = pointed_at(inner.content, fragment)
        if not is_schema(schema):
            raise GrammarError(f"The reference to {file.name}#{fragment} leads to no schema.")
        if isinstance(schema, bool):
            return schema
        return copy.deepcopy({key: value for key, value in schema.items() if key not in _OF_A_FILE})
