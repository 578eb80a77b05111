"""Judges an output by its schema, apart from any engine."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from decodescope.grammar.schema import parse_schema

# A value that breaks one of these stays wrong, however it goes on.
_PAST_MENDING = ("type", "additionalProperties", "maxItems", "maxProperties", "maxLength")


class Validity(NamedTuple):
    valid: bool | None
    problem: str = ""


def validate_output(schema_text: str, output: bytes) -> Validity:
    """What `jsonschema` says of an output, since an engine may ignore keywords."""
    try:
        value = json.loads(output)
    except (ValueError, RecursionError) as error:
        return Validity(False, f"it is not JSON ({error})")
    return _validate(schema_text, value, lambda keyword: True)


def validate_beginning(schema_text: str, value: Any) -> Validity:
    """`value` is as much as there is of an output that was cut off."""
    verdict = _validate(schema_text, value, lambda keyword: keyword in _PAST_MENDING)
    return Validity(None) if verdict.valid else verdict


def _validate(schema_text: str, value: Any, matters: Callable[[str], bool]) -> Validity:
    # Slow to import, and not needed before a run's first output has ended.
    from jsonschema.exceptions import best_match

    try:
        errors = _validator(schema_text).iter_errors(value)
        worst = best_match(error for error in errors if matters(error.validator))
    except Exception:
        # Engines take schemas that jsonschema cannot, such as patterns with \p{L}.
        return Validity(None)
    return Validity(False, f"at {worst.json_path}, {worst.message}") if worst else Validity(True)


@lru_cache(64)
def _validator(schema_text: str) -> Any:
    import referencing
    from jsonschema.validators import validator_for

    schema = parse_schema(schema_text)
    # With an empty registry, a $ref is never fetched from the network.
    return validator_for(schema)(schema, registry=referencing.Registry())
