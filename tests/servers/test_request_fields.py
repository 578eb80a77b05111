"""Our table of the fields that each server reads, held to what the real ones do."""

import json
from urllib.error import HTTPError

import pytest

import decodescope
import real_servers
from decodescope.stacks.request_fields import READS, is_read
from real_servers import ask
from served import (
    CHAT,
    words_of,
)

pytestmark = [pytest.mark.servers, pytest.mark.real_model]


KEYED = {"type": "object", "properties": {"zed": {"const": 1}}, "required": ["zed"]}
GBNF = 'root ::= "zed"'
# Where it is obeyed, each of these makes the answer hold "zed".
GRAMMARS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": KEYED}}},
    {"response_format": {"type": "json_schema", "json_schema": KEYED}},
    {"response_format": {"type": "json_schema", "schema": KEYED}},
    {"response_format": {"type": "json_object", "schema": KEYED}},
    *({name: KEYED} for name in ("json_schema", "guided_json", "format")),
    *({name: GBNF} for name in ("grammar", "guided_grammar", "ebnf")),
    *({name: "zed"} for name in ("regex", "guided_regex")),
    *(
        {"structured_outputs": one}
        for one in ({"json": KEYED}, {"regex": "zed"}, {"choice": ["zed"]})
    ),
]
# And each of these makes it another than the greedy one.
SETTINGS = [
    *(
        {name: 1}
        for name in ("max_completion_tokens", "n_predict", "num_predict", "max_new_tokens")
    ),
    *({name: 2} for name in ("repetition_penalty", "repeat_penalty")),
    {"options": {"repeat_penalty": 2}},
]


@pytest.fixture(scope="module", params=["llama.cpp", "ollama", "vllm"])
def server(request, gguf, tmp_path_factory):
    start = {
        "llama.cpp": lambda: real_servers.llama_server(gguf),
        "ollama": lambda: real_servers.ollama(gguf, tmp_path_factory.mktemp("ollama")),
        "vllm": real_servers.vllm,
    }
    with start[request.param]() as url:
        model = ask(f"{url}/v1/models")["data"][0]["id"]
        yield request.param, url, CHAT | {"model": model, "temperature": 0}


def said(url, body):
    """None if it is refused."""
    try:
        return ask(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
    except HTTPError:
        return None


def is_said_to_be_read(stack, fields):
    ((name, value),) = fields.items()
    if name == "options":
        name = f"options.{next(iter(value))}"
    return is_read(READS[stack, "openai"], name, value)


def test_a_grammar_is_obeyed_where_the_table_says(server):
    stack, url, body = server
    obeyed = ["zed" in (said(url, body | {"max_tokens": 10} | one) or "") for one in GRAMMARS]
    assert obeyed == [is_said_to_be_read(stack, one) for one in GRAMMARS]


def test_a_setting_is_obeyed_where_the_table_says(server):
    stack, url, body = server
    body = body | {"stop": ["."]}
    said(url, body)
    plain = said(url, body)
    obeyed = [said(url, body | one) != plain for one in SETTINGS]
    assert obeyed == [is_said_to_be_read(stack, one) for one in SETTINGS]


def test_a_pasted_request_is_sent_as_it_is_and_its_fault_is_named(server, cli, tmp_path):
    _, url, body = server
    body = body | {"max_tokens": 16, "guided_json": KEYED}
    (tmp_path / "curl.txt").write_text(f"curl {url}/v1/chat/completions -d '{json.dumps(body)}'")
    done = cli(
        "run", "--config", "curl.txt", "--server", url, "-o", "a.h5", "--detail", "timing", "--json"
    )
    data = json.loads(done.stdout)
    (finding,), (ours,) = data["findings"], data["requests"]
    assert ours["text"][:30] == said(url, body)[:30] and ours["valid"] is False
    assert finding["kind"] == "grammar_ignored"
    assert words_of(finding["message"]) == ["guided_json", "response_format.json_schema.schema"]
    with decodescope.Server(url) as backend:
        result = decodescope.sweep(
            tmp_path / "a.h5", finding["variants"], answers=True, engine=backend
        )
    assert "zed" in result.variants[0].answers.outputs[0].variant.text
