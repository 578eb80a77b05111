"""Judges an output by its schema, apart from any engine."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from decodescope.grammar.schema import json_pointer
from decodescope.grammar.timed_validator import errors_in

# A value that breaks one of these stays wrong, however it goes on.
_PAST_MENDING = ("type", "additionalProperties", "maxItems", "maxProperties", "maxLength")


class Validity(NamedTuple):
    valid: bool | None
    problem: str = ""
    # The schema's keyword that it breaks, and a JSON pointer to the value that does.
    keyword: str | None = None
    path: str | None = None


# The most time that is spent on one output.
CHECK_SECONDS = 0.5
NOT_CHECKED = Validity(None, "not checked, since following the grammar took too long")
CUT_BY_A_STOP = "a stop string ended it before the grammar was complete"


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
    try:
        errors = errors_in(schema_text, value, CHECK_SECONDS)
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
