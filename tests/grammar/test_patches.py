import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodescope.grammar.patches.keywords import keywords_of
from decodescope.grammar.patches.objects import close_objects
from decodescope.grammar.patches.outline import outline
from decodescope.grammar.patches.parts import Schema
from decodescope.grammar.patches.schema_text import rewritten
from properties import seeded

TEXT = st.text('ab"\\\n{[,: é😀', max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
LAYOUT = st.fixed_dictionaries(
    {"indent": st.sampled_from([None, 2]), "ensure_ascii": st.booleans()}
)


def rebuilt(value):
    if value.kind == "object":
        return {key.text: rebuilt(one) for key, one in zip(value.keys, value.children, strict=True)}
    if value.kind == "array":
        return list(map(rebuilt, value.children))
    return value.text if value.kind == "string" else json.loads(value.text)


@seeded
@given(JSON, LAYOUT)
def test_an_outline_reads_what_json_does_and_any_beginning_of_it(value, layout):
    text = json.dumps([value], **layout).encode()
    assert rebuilt(outline(text)) == [value] and outline(text).is_finished
    assert not any(outline(text[:end]).is_finished for end in range(1, len(text)))


@seeded
@given(st.binary(max_size=20) | st.text('{}[]",:\\ a1').map(str.encode))
def test_an_outline_stays_within_any_bytes(text):
    assert (value := outline(text)) is None or 0 <= value.start < value.end <= len(text)


@seeded
@given(JSON, JSON, LAYOUT)
def test_a_rewritten_text_is_the_new_value_in_its_order(old, new, layout):
    text = json.dumps(old, **layout)
    assert rewritten(text, old) == text
    assert json.dumps(json.loads(rewritten(text, new))) == json.dumps(new)


def test_a_patch_keeps_the_users_layout():
    schema = Schema('{\n\t"properties": {"a":   {"maximum": 1e3}},\n\t"title": "é"\n}\n')
    close_objects(schema, [])
    assert schema.patched_text() == (
        '{\n\t"properties": {"a":   {"maximum": 1e3}},\n\t"title": "é",\n'
        '\t"additionalProperties": false\n}\n'
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {}}, "required": ["b"]},
        {"properties": {"a": {}}, "$ref": "#/$defs/B", "$defs": {"B": {"properties": {"b": {}}}}},
        {"properties": {"a": {}}, "if": {"properties": {"a": {}}}, "then": {"required": ["b"]}},
        {"not": {"$ref": "#/$defs/B"}, "$defs": {"B": {"properties": {"b": {}}}}},
        {"properties": {"a": {}}, "additionalProperties": True},
        {"const": {"properties": {"a": {}}}, "allOf": [{"$ref": "#"}]},
    ],
)
def test_an_object_stays_open_where_it_needs_other_keys(schema):
    assert close_objects(Schema(json.dumps(schema)), []) == []


def test_a_property_named_like_a_keyword_is_no_keyword():
    schema = Schema('{"properties": {"pattern": {"maxLength": 5}, "a/b": {"pattern": "a"}}}')
    assert [(name, schema.pointer(part)) for name, part in keywords_of(schema)] == [
        ("pattern", "/properties/a~1b"),
        ("maxLength", "/properties/pattern"),
    ]


def test_a_keyword_that_a_condition_tests_is_not_offered():
    document = {
        "not": {"maxItems": 2, "items": {"$ref": "#/$defs/A"}},
        "if": {"minItems": 5},
        "then": {"maxItems": 9},
        "$defs": {"A": {"maxLength": 1, "items": {"$ref": "#/$defs/A"}}},
    }
    schema = Schema(json.dumps(document))
    offered = [(name, schema.pointer(part)) for name, part in keywords_of(schema)]
    assert offered == [("maxItems", "/then"), ("not", "/"), ("if", "/")]
