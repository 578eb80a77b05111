"""Grammar files as users save them."""

import json

import jsonschema
import pytest

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH
from decodescope.grammar.schema import allows_any_json
from decodescope.grammar.sources.reading import read_grammar
from decodescope.grammar.syntax import check_syntax
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file


@pytest.mark.parametrize("content", [b"a+ ", b"a+ \n", b"a+ \n\n \n", b"\xef\xbb\xbfa+ \r\n"])
def test_a_grammar_as_editors_save_it(tmp_path, content):
    (path := tmp_path / "a.REGEX").write_bytes(content)
    assert read_grammar(path) == {"format": "regex", "text": "a+ "}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a", r"Name it \.json"),
        ("a.json", "{}".encode("utf-16"), "not UTF-8"),
        ("a.gbnf", b"a" * (MAX_TEXT_LENGTH + 1), "over the limit"),
        ("a.json", b'{"items": {"type": "null", "type": "string"}}', "type is given twice"),
    ],
    ids=["suffix", "encoding", "size", "repeat"],
)
def test_a_grammar_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DecodescopeError, match=message):
        read_grammar(tmp_path / name)


OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
NAMED = {"name": "reply", "strict": True, "schema": OK}
TOOL = {"name": "f", "description": "Does it.", "parameters": OK}
ASKING = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def read(tmp_path):
    def reading(name, **files):
        for stem, content in files.items():
            path = tmp_path / stem.replace("__", "/").replace("_", ".")
            path.parent.mkdir(exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        grammar = read_grammar(tmp_path / name)
        check_syntax(grammar["format"], grammar["text"])
        return json.loads(grammar["text"]) if grammar["format"] == "json" else grammar

    return reading


@pytest.mark.parametrize(
    "document",
    [
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_object", "schema": OK},
        ASKING
        | {"response_format": {"type": "json_schema", "json_schema": NAMED}, "tools": [TOOL]},
        {"model": "m", "input": "Hi", "text": {"format": {"type": "json_schema"} | NAMED}},
        ASKING | {"format": OK},
        ASKING | {"extra_body": {"structured_outputs": {"json": json.dumps(OK)}}},
        {"custom_id": "1", "body": {"prompt": "Hi", "json_schema": OK}},
        TOOL,
        [{"type": "function", "function": TOOL}],
        {"name": "f", "input_schema": OK},
        ASKING
        | {
            "tools": [{"name": "g", "input_schema": {"type": "string"}}, TOOL],
            "tool_choice": {"type": "tool", "name": "f"},
        },
    ],
)
def test_a_wrapped_schema_is_the_plain_one(read, document):
    assert read("a.json", a_json=document) == OK
    pasted = {"format": "json", "text": json.dumps(document)}
    assert json.loads(make_spec({"prompt": "", "grammar": pasted}).grammar.text) == OK


def test_a_plain_schema_keeps_its_text_even_with_a_wrappers_keys(tmp_path):
    text = '{"type":"object",  "properties":{"schema":{"type":"string"}}, "schema":{"type":"null"}}'
    (tmp_path / "a.json").write_text(text)
    assert read_grammar(tmp_path / "a.json")["text"] == text


def test_a_request_can_hold_another_kind_of_grammar(read):
    assert read("a.json", a_json={"prompt": "Hi", "grammar": 'root ::= "a"'})["format"] == "gbnf"
    assert read("a.json", a_json=ASKING | {"guided_choice": ["a.b", "c"]})["text"] == r"a\.b|c"


def test_yaml_means_what_it_would_as_json(read):
    text = "properties:\n  on: {enum: [yes, no, 2024-01-02, 012, null]}\n  200: {maximum: 1e3}"
    assert read("a.yaml", a_yaml=text)["properties"] == {
        "on": {"enum": ["yes", "no", "2024-01-02", "012", None]},
        "200": {"maximum": 1000},
    }


def test_references_to_other_files_are_copied_in(read):
    assert read("a.json", a_json={"$ref": "b.json"}, b_json=OK) == OK
    schema = read(
        "a.json",
        a_json={
            "type": "array",
            "items": {"$ref": "parts/tree.yaml#/$defs/id"},
            "contains": {"$ref": "#/$defs/id"},
            "$defs": {"id": {"type": "object"}},
            "default": {"$ref": "b.json"},
        },
        parts__tree_yaml={
            "$defs": {
                "id": {"anyOf": [{"$ref": "../b.json"}, {"$ref": "#/$defs/more"}]},
                "more": {"type": "array", "items": {"$ref": "#/$defs/id"}},
                "secret": {"const": "unused"},
            }
        },
    )
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid([{"ok": True}, [[{"ok": False}]]]) and "unused" not in json.dumps(schema)
    assert not is_valid([{"ok": True}, [[{"ok": 1}]]]) and not is_valid([[{"ok": True}]])
    assert schema["default"] == {"$ref": "b.json"}


def test_openapi_lists_its_schemas_and_gives_the_one_that_is_named(read):
    pet = {"type": "array", "nullable": True, "items": {"$ref": "#/components/schemas/Tag"}}
    api = {"openapi": "3.1.0", "components": {"schemas": {"Pet": pet, "Tag": OK}}}
    with pytest.raises(DecodescopeError, match=r"OpenAPI.* Pet, Tag\. Choose one"):
        read("api.yaml", api_yaml=api)
    assert read("api.yaml:Pet") == {
        "type": ["array", "null"],
        "items": {"$ref": "#/$defs/Tag"},
        "$defs": {"Tag": OK},
    }


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"name": "Ann", "age": 3}, "none of its keys .name, age."),
        (
            {"title": "A lamp", "items": [{"id": 1}], "format": "pdf", "price": 3},
            "not a JSON Schema",
        ),
        ({"type": "module", "name": "left-pad"}, 'no type "module"'),
        ({"text": {"title": "A"}, "likes": 3}, "not a JSON Schema"),
        ([1, 2], "not a JSON Schema"),
        (ASKING, "not a JSON Schema"),
        ({"guided_json": OK, "guided_regex": "a"}, "a grammar in each of"),
        ({"tools": [TOOL, {"name": "g"}], "tool_choice": {"name": "g"}}, "not a JSON Schema"),
        ([TOOL, TOOL | {"name": "g"}], "these schemas: f, g"),
        ({"items": {"$ref": "https://example.com/a.json"}}, "Nothing is fetched"),
        ({"$ref": "missing.json"}, "refers to missing.json"),
        ({"items": {"$ref": "data.json"}}, "leads to no schema"),
    ],
)
def test_what_is_no_schema_is_refused(read, document, message):
    with pytest.raises(DecodescopeError, match=message):
        read("a.json", a_json=document, data_json={"key": "private"})


def test_a_schema_that_constrains_nothing_is_said_to(run):
    for schema in (True, {"title": "A", "$defs": {"a": OK}}, {"properties": {"a": {}}}):
        assert allows_any_json("json", json.dumps(schema))
    for schema in (OK, {"additionalProperties": False}, {"$ref": "#/$defs/a", "$defs": {"a": OK}}):
        assert not allows_any_json("json", json.dumps(schema))
    (check,) = run(grammar={"format": "json", "text": "{}"}, max_tokens=2).info.checks
    assert "constrains nothing" in check.message


def test_a_pydantic_class_runs_only_when_the_user_names_it(read, tmp_path):
    code = (
        "from __future__ import annotations\nfrom pydantic import BaseModel\nfrom inner "
        "import Tag\n"
        f"open({str(tmp_path / 'ran')!r}, 'w'); print('loading', end='')\n"
        "class Pet(BaseModel):\n    tags: list[Tag]\n"
    )
    (tmp_path / "m.py").write_text(code)
    (tmp_path / "run.yaml").write_text("prompt: Hi\ngrammar: {file: 'm.py:Pet'}")
    with pytest.raises(DecodescopeError, match="is code"):
        read_run_file(tmp_path / "run.yaml")
    with pytest.raises(DecodescopeError, match="Name a class"):
        read("m.py")
    assert not (tmp_path / "ran").exists()
    schema = read("m.py:Pet", inner_py="import enum\nTag = enum.StrEnum('Tag', 'old new')")
    assert schema["required"] == ["tags"] and schema["$defs"]["Tag"]["enum"] == ["old", "new"]
    with pytest.raises(DecodescopeError, match="no such class"):
        read("m.py:Dog")


def test_openapis_bounds_and_nulls_become_json_schemas(read):
    tag = {"$ref": "#/components/schemas/Tag"}
    schemas = {
        "Tag": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "Beside": tag | {"nullable": True},
        "Within": {"type": "number", "allOf": [tag], "nullable": True},
    }
    api = {"openapi": "3.0.0", "components": {"schemas": schemas}}
    for name in ("Beside", "Within"):
        validator = jsonschema.Draft202012Validator(read(f"api.json:{name}", api_json=api))
        assert list(map(validator.is_valid, [None, 0.5, 0, "a"])) == [True, True, False, False]


@pytest.mark.parametrize(
    ("package", "opening"),
    [
        ("", "from shop.kinds import Size"),
        ("from .models.pet import Pet", "from ..kinds import Size"),
        ("raise ImportError", "from sibling import Size"),
        ("", "import atexit; atexit.register(print, 'bye'); Size = int"),
    ],
    ids=["absolute", "relative", "unused package", "prints at exit"],
)
def test_a_pydantic_class_in_a_package(read, tmp_path, package, opening):
    files = {
        "__init__.py": package,
        "kinds.py": "Size = int",
        "models/__init__.py": "",
        "models/sibling.py": "Size = int",
        "models/pet.py": f"{opening}\nimport pydantic\nclass Pet(pydantic.BaseModel): size: Size",
    }
    (tmp_path / "shop/models").mkdir(parents=True)
    for name, code in files.items():
        (tmp_path / "shop" / name).write_text(code)
    assert read("shop/models/pet.py:Pet")["properties"]["size"]["type"] == "integer"
