"""`jsonschema`, held to a deadline.

Nested unions can take it years, and so can a pattern such as (a+)+$ in Python's `re`, which
cannot be stopped.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias

from decodescope.grammar.schema import parse_schema

# It takes the validator, the keyword's value, the instance and the schema, and gives the errors.
_Keyword: TypeAlias = Callable[[Any, Any, Any, Any], Any]
_deadline = ContextVar[float]("deadline")


def errors_in(schema_text: str, value: Any, seconds: float) -> list[Any]:
    """Raises TimeoutError."""
    validator = _validator(schema_text)
    _deadline.set(time.monotonic() + seconds)
    return list(validator.iter_errors(value))


@lru_cache(64)
def _validator(schema_text: str) -> Any:
    # Slow to import, and not needed before a run's first output has ended.
    import referencing
    from jsonschema.validators import extend, validator_for

    schema = parse_schema(schema_text)
    plain = validator_for(schema)
    if isinstance(schema, dict):
        # With this, a reference to the root would bring jsonschema's own keywords back.
        schema = {name: value for name, value in schema.items() if name != "$schema"}
    keywords = plain.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _of_unmatched(plain.VALIDATORS["additionalProperties"]),
    }
    timed = {name: _timed(keyword) for name, keyword in keywords.items()}
    # With an empty registry, a $ref is never fetched from the network.
    return extend(plain, timed)(schema, registry=referencing.Registry())  # type: ignore[no-untyped-call]


def _seconds_left() -> float:
    if (left := _deadline.get() - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _timed(keyword: _Keyword) -> _Keyword:
    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        _seconds_left()
        return keyword(validator, value, instance, schema)

    return check


def _matches(pattern: str, text: str) -> bool:
    import regex

    return bool(regex.search(pattern, text, timeout=_seconds_left()))


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Any]:
    from jsonschema import ValidationError

    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, instance: Any, schema: Any) -> Iterator[Any]:
    for name, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, inner in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value, inner, path=name, schema_path=pattern)


def _of_unmatched(keyword: _Keyword) -> _Keyword:
    """It gets no patterns to search with, and none of the properties that those match."""

    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        if isinstance(instance, dict) and (patterns := schema.get("patternProperties")):
            schema = {"properties": schema.get("properties", {})}
            instance = {
                name: inner
                for name, inner in instance.items()
                if not any(_matches(pattern, name) for pattern in patterns)
            }
        return keyword(validator, value, instance, schema)

    return check
