"""Judges an output by its schema, apart from any engine, and within a deadline.

Nested unions can take `jsonschema` years, and so can a pattern such as (a+)+$ in Python's `re`,
which cannot be stopped.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeAlias

from decodescope.grammar.schema import json_pointer, make_bounds_numeric, parse_schema

# A value that breaks one of these stays wrong, however it goes on.
_PAST_MENDING = ("type", "additionalProperties", "maxItems", "maxProperties", "maxLength")
# The most time that is spent on one output.
CHECK_SECONDS = 0.5
CUT_BY_A_STOP = "a stop string ended it before the grammar was complete"
# It takes the validator, the keyword's value, the instance and the schema, and gives the errors.
_Keyword: TypeAlias = Callable[[Any, Any, Any, Any], Any]
# It skips escapes and classes, in which a $ is only a character.
_END_ANCHOR = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|(\$)", re.DOTALL)
_deadline = ContextVar[float]("deadline")


class Validity(NamedTuple):
    valid: bool | None
    problem: str = ""
    # The schema's keyword that it breaks, and a JSON pointer to the value that does.
    keyword: str | None = None
    path: str | None = None


NOT_CHECKED = Validity(None, "not checked, since following the grammar took too long")


def validate_output(schema_text: str, output: bytes) -> Validity:
    """What `jsonschema` says of an output, since an engine may ignore keywords."""
    try:
        value = json.loads(output, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        return Validity(False, f"it is not JSON ({error})")
    return _validate(schema_text, value, lambda keyword: True)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def validate_beginning(schema_text: str, value: Any) -> Validity:
    """`value` is as much as there is of an output that was cut off."""
    verdict = _validate(schema_text, value, lambda keyword: keyword in _PAST_MENDING)
    return Validity(None) if verdict.valid else verdict


def _validate(schema_text: str, value: Any, matters: Callable[[str], bool]) -> Validity:
    try:
        validator = _validator(schema_text)
        _deadline.set(time.monotonic() + CHECK_SECONDS)
        errors = validator.iter_errors(value)
        worst = _cause([error for error in errors if matters(error.validator)])
    except TimeoutError:
        return NOT_CHECKED
    except Exception:
        # Engines take schemas that jsonschema cannot.
        return Validity(None)
    if not worst:
        return Validity(True)
    problem = f"at {worst.json_path}, {worst.message}"
    return Validity(False, problem, worst.validator, json_pointer(worst.absolute_path))


def _cause(errors: list[Any]) -> Any:
    """The most telling error. In a union, that is in the one branch of the value's own type."""
    # Slow to import, and not needed before a run's first output has ended.
    from jsonschema.exceptions import best_match, relevance

    if not errors:
        return None
    inner = max(errors, key=relevance).context
    other_types = {
        error.schema_path[0] for error in inner if error.validator == "type" and not error.path
    }
    fitting = [
        error for error in inner if error.schema_path and error.schema_path[0] not in other_types
    ]
    if len({error.schema_path[0] for error in fitting}) == 1:
        return _cause(fitting)
    return best_match(errors)


@lru_cache(64)
def _validator(schema_text: str) -> Any:
    # Slow to import, and not needed before a run's first output has ended.
    import referencing
    from jsonschema.validators import extend, validator_for

    schema = parse_schema(schema_text)
    plain = validator_for(schema)
    # A schema that declares draft 4 gets a validator that reads the switches.
    if "exclusiveMinimum" in plain.VALIDATORS:
        make_bounds_numeric(schema)
    if isinstance(schema, dict):
        # With this, a reference to the root would bring jsonschema's own keywords back.
        schema = {name: value for name, value in schema.items() if name != "$schema"}
    keywords = plain.VALIDATORS | {
        "multipleOf": _multiple_of,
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

    if text.endswith("\n") and "(?m" not in pattern:
        # Python's $ also matches before a last line break, and a schema's does not.
        pattern = _END_ANCHOR.sub(lambda part: r"\Z" if part[1] else part[0], pattern)
    return bool(regex.search(pattern, text, timeout=_seconds_left()))


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Any) -> Iterator[Any]:
    """As decimals, since in binary 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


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
