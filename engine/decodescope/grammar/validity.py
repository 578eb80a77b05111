"""Judges an output by its schema, apart from any engine."""

import json
from typing import NamedTuple

import jsonschema
import referencing

from decodescope.grammar.schema import parse_schema


class Validity(NamedTuple):
    valid: bool | None
    problem: str = ""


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
