"""A schema's check of an output ends in time, and is still jsonschema's."""

import json

import jsonschema
import pytest

from decodescope.grammar.languages import language_of
from decodescope.grammar.validity import NOT_CHECKED, validate_output

ENDLESS, NAME = "^(a|aa)+$", "a" * 80 + "!"
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
BETWEEN = {"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}
EITHER = {"anyOf": [{"items": {"$ref": "#"}, "minItems": 2, "type": "array"}] * 2}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {ENDLESS: {}}, "additionalProperties": False}, {NAME: 1}),
        (DRAFT | {"pattern": ENDLESS, "items": {"$ref": "#"}}, [NAME]),
        (EITHER, json.loads("[" * 40 + "]" * 40)),
    ],
)
def test_a_check_that_would_take_years_is_given_up(schema, value):
    assert validate_output(json.dumps(schema), json.dumps(value).encode()) == NOT_CHECKED


@pytest.mark.parametrize("value", [{"x1": 1}, {"x1": "a"}, {"y": 1}, {"z": 1}, {"z": None}, 3])
def test_patterns_of_names_are_judged_as_jsonschema_does(value):
    schema = {
        "properties": {"y": {}},
        "patternProperties": {"^x": {"type": "integer"}},
        "additionalProperties": {"type": "null"},
    }
    ours = validate_output(json.dumps(schema), json.dumps(value).encode())
    assert ours.valid == jsonschema.Draft202012Validator(schema).is_valid(value)


def test_a_long_output_that_was_not_checked_leaves_whole_ones_checked():
    language = language_of("json", '{"required": ["name"]}')
    assert language.judge('{"a": [' + "1, " * 500_000, has_ended=False) == NOT_CHECKED
    assert language.judge('{"a": [' + "1, " * 500_000 + "1]}", has_ended=True).valid is False


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, ["19.99", "0.07", "-4.35", "3", "1e3", '"a"'], ["19.995", "1e-9"]),
        ({"multipleOf": 2}, ["4", "4.0", "true"], ["3", "9007199254740993"]),
        ({"items": {"type": "number"}}, ["[1.5]"], ["[NaN]", "[Infinity]", "[-Infinity]"]),
        (BETWEEN, ["0.5", "2"], ["0", "2.5"]),
        (BETWEEN | {"$schema": "http://json-schema.org/draft-04/schema#"}, ["0.5", "2"], ["0"]),
        ({"pattern": "^[a-z]+$"}, ['"abc"'], [r'"abc\n"']),
        ({"pattern": r"^[$]\$\n$"}, [r'"$$\n"'], [r'"$$\n\n"']),
        ({"pattern": "(?m)^a$"}, [r'"a\n"'], [r'"b\n"']),
    ],
)
def test_numbers_and_patterns_mean_what_the_standard_says(schema, good, bad):
    verdicts = [validate_output(json.dumps(schema), text.encode()).valid for text in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)
