"""JSON Schema, apart from any engine."""

import json
from typing import Any, NamedTuple

import jsonschema
import referencing

from decodescope.errors import GrammarError


class Validity(NamedTuple):
    valid: bool | None
    problem: str = ""


def parse_schema(text: str) -> Any:
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        raise GrammarError(
            f"The schema has a syntax error at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. It must be plain JSON."
        ) from error
    if not isinstance(schema, dict | bool):
        raise GrammarError('A schema must be a JSON object, such as {"type": "string"}.')
    return schema


def validate_output(schema_text: str, output: bytes) -> Validity:
    """What `jsonschema` says of an output, since an engine may ignore keywords."""
    schema = parse_schema(schema_text)
    try:
        value = json.loads(output)
    except ValueError as error:
        return Validity(False, f"it is not JSON ({error})")
    try:
        # With an empty registry, a $ref is never fetched from the network.
        validator_class = jsonschema.validators.validator_for(schema)
        errors = validator_class(schema, registry=referencing.Registry()).iter_errors(value)
        worst = jsonschema.exceptions.best_match(errors)
    except Exception:
        # Engines take schemas that jsonschema cannot, such as patterns with \p{L}.
        return Validity(None)
    return Validity(False, f"at {worst.json_path}, {worst.message}") if worst else Validity(True)
