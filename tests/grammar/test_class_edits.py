"""Patches applied together, and their words for a class, held to pydantic's own schemas."""

import json
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, RootModel, create_model

from decodescope.grammar.patches.class_edits import class_edits
from decodescope.grammar.patches.schema_text import merged

SHORT = Annotated[str, Field(max_length=40)]


def schema_of(config=None, minutes=int, **fields):
    step = create_model("Step", minutes=minutes)
    return json.dumps(
        create_model("Ticket", __config__=config, step=step, **fields).model_json_schema()
    )


def test_each_edit_is_the_one_that_made_the_second_class():
    before = schema_of(
        title=Annotated[str, Field(max_length=30)],
        tags=list[str],
        note=str | None,
        either=int | str,
        by_name=dict[str, list[str]],
        stars=Annotated[int, Field(ge=1, le=2)],
    )
    after = schema_of(
        ConfigDict(extra="forbid"),
        Annotated[int, Field(ge=0, le=9)],
        title=Annotated[str, Field(max_length=90)],
        tags=Annotated[list[SHORT], Field(max_length=3)],
        note=Annotated[str | None, Field(max_length=40)],
        either=int | SHORT,
        by_name=dict[str, list[SHORT]],
        stars=Literal[1, 2],
    )
    short = "`Annotated[str, Field(max_length=40)]`"
    assert class_edits(before, after) == {
        "Ticket": 'add `model_config = ConfigDict(extra="forbid")`',
        "Ticket.title": "set `Field(max_length=90)`, in place of 30",
        "Ticket.tags": f"set `Field(max_length=3)`; and make each item {short}",
        "Ticket.note": "set `Field(max_length=40)`",
        "Ticket.either": f"make alternative 2 {short}",
        "Ticket.by_name": f"make each item of each value {short}",
        "Ticket.stars": "take out `le`; and take out `ge`; and make it `Literal[1, 2]`",
        "Step.minutes": "set `Field(le=9, ge=0)`",
    }


def test_a_change_that_no_edit_gives_has_none():
    assert not class_edits(schema_of(a=str, b=str), schema_of(a=SHORT))
    assert not class_edits(schema_of(a=str, b=str), schema_of(a=SHORT, b=int))
    assert not class_edits(schema_of(a=str), schema_of(a=SHORT, b=int))
    before, after = (
        schema_of(a=kind, tags=create_model("Tags", __base__=RootModel[list[kind]]))
        for kind in (str, SHORT)
    )
    assert not class_edits(before, after)
    plain = '{"properties": {"a": {"type": "string"%s}}}'
    assert not class_edits(plain % "", plain % ', "maxLength": 3')


def test_patches_of_one_schema_add_up():
    text = schema_of(a=str, b=list[str] | None)
    patches = [
        schema_of(a=SHORT, b=list[str] | None),
        schema_of(b=list[str] | None, a=str).replace('["step", "b", "a"]', '["step", "a", "b"]'),
        schema_of(
            ConfigDict(extra="forbid"), a=Annotated[str, Field(max_length=7)], b=list[SHORT] | None
        ),
    ]
    whole = json.loads(merged(text, patches))
    assert whole == json.loads(schema_of(ConfigDict(extra="forbid"), a=SHORT, b=list[SHORT] | None))
    assert list(whole["properties"]) == ["step", "b", "a"]
