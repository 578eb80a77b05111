"""Rounds of patches, on a server that runs on in the first field that has no bound."""

import json
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, create_model

import decodescope
from decodescope.backends.server.server import Server
from stand_in import says


class Note(BaseModel):
    title: str
    tags: list[str]


class Edited(BaseModel):
    title: str = Field(max_length=40)
    tags: Annotated[list[Annotated[str, Field(max_length=40)]], Field(max_length=3)]


def schema_in(body):
    return body["response_format"]["json_schema"]["schema"]["properties"]


def runs_on(body):
    fields, text = schema_in(body), '{"title": "'
    for is_bounded, repeated, ending in (
        ("maxLength" in fields["title"], "ab ", 'ab", "tags": ["'),
        ("maxLength" in fields["tags"]["items"], "cd ", 'cd"'),
        ("maxItems" in fields["tags"], ', "cd"', "]}"),
    ):
        if not is_bounded:
            return says(text, *[repeated] * (body["max_tokens"] - 1), finish="length")
        text += ending
    return says(text[:5], text[5:])


def grammar_of(model):
    return {"format": "json", "text": json.dumps(model.model_json_schema())}


def test_a_loop_that_moves_from_field_to_field_is_fixed_in_one_go(stand_in, run_on, cli):
    server = stand_in(runs_on)
    run_on(server.url, grammar=grammar_of(Note), max_tokens=100)
    assert "--fix" in cli("report", "served-0.h5").stdout
    done = cli("sweep", "served-0.h5", "--fix", "--server", server.url)
    assert not done.returncode and "ended, valid" in done.stdout and "3 rounds" in done.stdout
    assert "`Note.title`: set `Field(max_length=40)`." in done.stdout
    assert schema_in(server.bodies[-1]) == Edited.model_json_schema()["properties"]


def test_a_fix_that_does_not_help_says_so(stand_in, run_on, cli):
    server = stand_in(lambda body: says('{"title": "', *["ab "] * 99, finish="length"))
    run_on(server.url, grammar=grammar_of(Note), max_tokens=100)
    done = cli("sweep", "served-0.h5", "--fix", "--server", server.url)
    assert done.returncode == 1 and "no further patch helped" in " ".join(done.stdout.split())


def test_taking_out_a_broken_keyword_is_no_fix(stand_in, run_on):
    server = stand_in(lambda body: says('"', 'b"'))
    session = run_on(server.url, grammar={"format": "json", "text": '{"pattern": "^a"}'})
    assert decodescope.report(session)["findings"][0]["patched"] == "{}"
    with (
        Server(server.url) as backend,
        pytest.raises(decodescope.DecodescopeError, match="No finding"),
    ):
        decodescope.fix(session, engine=backend)


def test_a_fix_keeps_every_patch_though_the_output_is_still_cut_off(stand_in, run_on):
    def never_ends(body):
        is_bounded = "maxLength" in schema_in(body)["tags"]["items"]
        return (
            says('{"title"', ': "a", "tags": [', finish="length") if is_bounded else runs_on(body)
        )

    server = stand_in(never_ends)
    session = run_on(server.url, grammar=grammar_of(Note), max_tokens=100)
    with Server(server.url) as backend:
        (variant,) = decodescope.fix(session, engine=backend).variants
    assert list(variant.grammar_change.class_edits) == ["Note.title", "Note.tags"]
    assert "max_tokens" not in variant.differences


def test_a_fix_raises_a_rows_own_limit_where_it_must(stand_in, run_on):
    def needs_room(body):
        if "maxLength" not in schema_in(body)["title"]:
            return runs_on(body)
        pieces = ['{"title": "a", "tags": [', *" " * 20, '"b"', *"\t\n" * 20, "]}"]
        if body["max_tokens"] < len(pieces):
            return says(pieces[0], '"b"', finish="length")
        return says(*pieces)

    server = stand_in(needs_room)
    prompts = [{"text": "Hi", "settings": {"max_tokens": 50}}]
    session = run_on(server.url, grammar=grammar_of(Note), prompts=prompts, max_tokens=256)
    with Server(server.url) as backend:
        (variant,) = decodescope.fix(session, engine=backend).variants
    assert variant.answers.outputs[0].variant.valid


def test_a_dict_that_runs_on_is_named(stand_in, run_on):
    words = [
        "alpha",
        "be",
        "gam",
        "delta",
        "eps",
        "zeta",
        "et",
        "theta",
        "io",
        "kappa",
        "lam",
        "mu",
    ]
    entries = [f'"{word}": {7**at}, ' for at, word in enumerate(words)]
    server = stand_in(lambda body: says('{"extras": {', *entries, finish="length"))
    order = create_model("Order", extras=dict[str, int])
    session = run_on(server.url, grammar=grammar_of(order), max_tokens=13)
    (finding,) = decodescope.report(session)["findings"]
    assert finding["kind"] == "unbounded_value" and "object at `/extras`" in finding["message"]
    assert not finding["patched"]


def test_a_fix_says_that_a_string_is_still_cut(stand_in, run_on):
    def fills_it(body):
        text = ("the soup and " * 20)[: schema_in(body)["title"]["maxLength"] - 2] + " a"
        return says('{"title": "', text, '", "tags": []}')

    session = run_on((server := stand_in(fills_it)).url, grammar=grammar_of(Edited), max_tokens=100)
    with Server(server.url) as engine:
        text = decodescope.markdown(decodescope.fix(session, engine=engine))
    assert "Still found with the fixed grammar: `maxLength` cut off" in text
