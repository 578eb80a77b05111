"""Calls of tools, held to their schemas in the form that the chat template gives them."""

import json
import re

import jsonschema
import pytest

import tiny
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.places import token_places
from decodescope.errors import DecodescopeError
from decodescope.grammar.tools import as_openai_tool
from decodescope.spec.resolving import changed
from decodescope.worker.tokenization.call_format import call_format
from decodescope.worker.tokenization.template import Chat, Template
from stand_in import says

PORT = {"type": "object", "properties": {"port": {"enum": ["Oban", "Wick"]}}, "required": ["port"]}
TOOLS = [{"name": "tide", "parameters": PORT}, {"name": "now", "description": "The time."}]
TAGGED = '<call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</call>'
THINKS = "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"


def template(call, arguments="call.function.arguments | tojson"):
    call = call.replace("NAME", "{{ call.function.name }}")
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls %}"
        + call.replace("ARGUMENTS", f"{{{{ {arguments} }}}}")
        + "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """It ends its output wherever it may."""
    tokenizer = tiny.make_tokenizer(["<call>"], template(TAGGED))
    return tiny.save(
        tmp_path_factory.mktemp("agent"), tiny.make_chain({}, len(tokenizer)), tokenizer
    )


@pytest.fixture
def call(run, agent):
    settings = {"model": agent, "max_tokens": 200, "sampling": {"temperature": 0.2}}
    return lambda **more: run(**settings | more)


def parsed(request):
    assert request.valid
    return json.loads(re.fullmatch(r"<call>\n(.*)\n</call>", request.text, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        (template(TAGGED), ('<call>\n{"name": "', '", "arguments": ', "}\n</call>")),
        (template("<f=NAME> ARGUMENTS", "'' + call.function.arguments"), ("<f=", "> ", "")),
        (template("<f=NAME>ARGUMENTS", "call.function.arguments | list"), None),
        (template("[NAME {{ call.id }} ARGUMENTS]"), None),
        (template("[F]NAME ARGUMENTS").replace("{{ m.c", f"{THINKS}{{{{ m.c"), ("[F]", " ", "")),
        (tiny.TEMPLATE, None),
    ],
)
def test_the_form_of_a_call_comes_from_the_template(source, parts):
    chat = Chat([], tuple(map(as_openai_tool, TOOLS)))
    assert call_format(Template(tiny.make_tokenizer(template=source)), chat, ["</s>"]) == parts


@pytest.mark.parametrize("engine_name", ["xgrammar", "llguidance"])
def test_a_required_call_names_a_tool_and_fits_its_schema(call, engine_name):
    session = call(tools=TOOLS, tool_choice="required", requests=8, grammar={"engine": engine_name})
    calls = list(map(parsed, request_reports(session)))
    assert {each["name"] for each in calls} == {"tide", "now"}
    for each in calls:
        jsonschema.validate(each["arguments"], PORT if each["name"] == "tide" else {"const": {}})
    assert {"(tag)", "/port"} <= set(token_places(session))
    assert session.info.grammar_engine == engine_name


def test_the_session_holds_the_grammar_and_runs_again(call, engine, tmp_path):
    session = call(tools=TOOLS, tool_choice="tide")
    again = engine.run(changed(session.info.spec, {}), tmp_path / "again.h5")
    assert parsed(request_reports(again)[0])["name"] == "tide"
    assert again.tokens["id"].tolist() == session.tokens["id"].tolist()


def test_each_row_has_its_own_tools_and_choice(call, tmp_path):
    named = {"type": "function", "function": {"name": "now"}}
    rows = [
        {"tools": TOOLS[:1], "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": named},
        {"tools": TOOLS},
        {},
    ]
    lines = (json.dumps({"prompt": "Hi"} | row) for row in rows)
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    first, second, in_words, free = request_reports(call(prompts=path, tool_choice="auto"))
    assert [parsed(first)["name"], parsed(second)["name"]] == ["tide", "now"]
    assert [(each.text, each.valid) for each in (in_words, free)] == [("", True), ("", None)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tool_choice": "tides"}, "auto, required, or one of the tools: tide"),
        (
            {"tool_choice": "auto", "grammar": {"format": "regex", "text": "a"}},
            "grammar of its own",
        ),
        ({"tool_choice": "auto"}, "does not write a tool call as a name and then JSON"),
    ],
)
def test_refusals(run, settings, message):
    with pytest.raises(DecodescopeError, match=message):
        run(tools=TOOLS, **settings)


def test_the_form_keeps_the_settings_of_the_grammar_to_come(window, tiny_spec):
    window.form.fill(tiny_spec(tools=TOOLS, tool_choice="tide", grammar={"after": "</think>"}))
    spec = window.form.spec()
    assert (spec.tool_choice, spec.grammar.after) == ("tide", "</think>")


def test_a_server_is_sent_the_choice(stand_in, run_on):
    bodies = []
    server = stand_in(lambda body: bodies.append(body) or says("a", "b"), "vllm")
    run_on(server.url, tools=TOOLS, tool_choice="tide")
    assert bodies[-1]["tool_choice"] == {"type": "function", "function": {"name": "tide"}}


@pytest.mark.parametrize(("port", "valid"), [("Oban", True), ("Paris", False)])
def test_a_server_is_sent_a_structural_tag_and_held_to_it(stand_in, run_on, port, valid):
    structures = [{"begin": "<call>", "schema": PORT, "end": "</call>"}]
    tags, bodies = {"type": "structural_tag", "structures": structures, "triggers": ["<call>"]}, []
    answer = ("So <call>", json.dumps({"port": port}), "</call>")
    server = stand_in(lambda body: bodies.append(body) or says(*answer), "vllm")
    session = run_on(server.url, grammar={"format": "json", "text": json.dumps(tags)})
    assert bodies[-1]["response_format"] == tags
    assert request_reports(session)[0].valid is valid
