"""Parses the JSON and YAML that users write by hand."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text

YAML_SUFFIXES = (".yaml", ".yml")


class YamlLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        without_repeats([(str(key.value), None) for key, _ in node.value if key.value != "<<"])
        return node


class JsonLikeLoader(YamlLoader):
    """Reads plain values as YAML 1.2 does: `no` and a date are text, and 1e3 is a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {
            self.construct_scalar(key): self.construct_object(value, deep)
            for key, value in node.value
        }


JsonLikeLoader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9]*)|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    JsonLikeLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
    )


def read_document(path: Path, loader: type[YamlLoader] = JsonLikeLoader) -> Any:
    """A file named .json is JSON, and any other is YAML."""
    text = read_text(path, MAX_TEXT_LENGTH)
    try:
        if path.suffix.lower() == ".json":
            document = json.loads(text, object_pairs_hook=without_repeats)
        else:
            document = yaml.load(text, loader)
        length = _length_in_full(document, {})
        if loader is JsonLikeLoader and length <= MAX_TEXT_LENGTH:
            # A YAML tag can make a value that JSON lacks, and an alias is not a copy.
            document = json.loads(json.dumps(document))
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise DecodescopeError(f"{path} has a syntax error: {reason}") from error
    if length > MAX_TEXT_LENGTH:
        raise DecodescopeError(
            f"With its aliases written out, {path} is over the limit of "
            f"{MAX_TEXT_LENGTH:,} characters."
        )
    return document


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON and YAML libraries keep the last value of a repeated key, and lose the others."""
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key} is given twice. Keep one.")
    return mapping


def _length_in_full(value: Any, known: dict[int, int]) -> int:
    """A few lines of YAML aliases can stand for gigabytes."""
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in known:
        parts = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_length_in_full(part, known) for part in parts)
    return known[id(value)]
