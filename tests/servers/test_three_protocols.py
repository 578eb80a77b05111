"""The protocols on the real servers, held to the official SDKs: as we send them, and recorded."""

import json
import os
import subprocess
import sys

import anthropic
import ollama
import openai
import pytest

import applications
import decodescope
import real_servers
from decodescope.backends.proxy.addresses import environment
from decodescope.errors import DecodescopeError
from decodescope.protocols.known import PROTOCOLS
from real_servers import ask
from served import CHAT, GREEDY, JSON, LONG, QUESTION, SCHEMA, first, kinds

pytestmark = [pytest.mark.servers, pytest.mark.real_model]

NEW = ("responses", "messages")
FACTS = ("text", "prompt_tokens", "output_tokens", "finish_reason")
CALL = {"id": "c1", "function": {"name": "tide", "arguments": {"ok": True}}}
AGENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Tide?"},
    {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]},
    {"role": "tool", "content": "High.", "tool_call_id": "c1"},
    {"role": "assistant", "content": "High."},
    {"role": "user", "content": "Sure?"},
]


@pytest.fixture(scope="module", params=["llama.cpp", "ollama", "vllm"])
def server(request, gguf, tmp_path_factory):
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    start = {
        "llama.cpp": lambda: real_servers.llama_server(gguf),
        "ollama": lambda: real_servers.ollama(gguf, tmp_path_factory.mktemp("ollama")),
        "vllm": lambda: real_servers.vllm("--enable-prompt-tokens-details", *tools),
    }
    with start[request.param]() as url:
        yield request.param, url, ask(f"{url}/v1/models")["data"][0]["id"]


@pytest.fixture
def facts(server, run_on):
    def of(protocol, **settings):
        prompt = {} if "prompts" in settings else {"prompt": QUESTION}
        request = first(run_on(server[1], protocol=protocol, **GREEDY | prompt | settings))
        return [request[name] for name in FACTS]

    return of


@pytest.mark.parametrize(
    "settings",
    [{"max_tokens": 4}, {"max_tokens": 40}, {"prompts": [{"messages": AGENT}], "max_tokens": 3}],
)
def test_one_prompt_gives_the_same_text_and_counts(facts, settings):
    usual = facts(None, **settings)
    assert usual[0] and [facts(protocol, **settings) for protocol in ("chat", *NEW)] == [usual] * 3


def test_the_sdks_read_the_same(server, facts):
    _, url, model = server
    text, prompt_tokens, output_tokens, _ = facts("responses", max_tokens=4)
    asked = {"model": model, "extra_body": {"temperature": 0}}
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="k").responses.with_raw_response
    messages = anthropic.Anthropic(base_url=url, api_key="k").messages.with_raw_response
    replies = {
        "responses": responses.create(input=QUESTION, max_output_tokens=4, **asked),
        "messages": messages.create(max_tokens=4, **CHAT, **asked),
    }
    response, message = (reply.parse() for reply in replies.values())
    assert response.output_text == message.content[0].text == text
    assert (response.usage.input_tokens, message.usage.output_tokens) == (
        prompt_tokens,
        output_tokens,
    )
    for name, reply in replies.items():
        whole = PROTOCOLS[name].read_reply(reply.http_response.content)
        assert (whole.text, whole.figures["prompt_tokens"], whole.count) == (
            text,
            prompt_tokens,
            output_tokens,
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": [" of"]},
        {"grammar": JSON, "max_tokens": 50},
        {"grammar": {"format": "gbnf", "text": 'root ::= "zed"'}},
        {"sampling": {"temperature": 2, "top_k": 1}},
        {"sampling": {"temperature": 2, "min_p": 1}},
        {"sampling": {"temperature": 1.5, "seed": 7, "top_p": 1}},
        {"sampling": {"temperature": 0, "repetition_penalty": 2}},
        {"sampling": {"temperature": 0, "logit_bias": ["2000=100"]}},
    ],
)
def test_a_setting_takes_effect_or_is_refused(facts, settings):
    outcomes = []
    for protocol in (None, *NEW):
        try:
            text, _, _, reason = facts(protocol, **{"max_tokens": 6} | settings)
            outcomes.append((text, reason))
        except DecodescopeError as refusal:
            assert "has no field for" in str(refusal)
    assert len(set(outcomes)) <= 1


def test_vllms_tool_calls_are_read(server, facts):
    if server[0] != "vllm":
        pytest.skip("This model's template has no tools, and only vLLM forces a call without them.")
    tools = {
        "tools": [{"name": "tide", "parameters": SCHEMA}],
        "tool_choice": "tide",
        "max_tokens": 30,
    }
    for protocol in ("chat", *NEW):
        assert "".join(facts(protocol, **tools)[0].split()).startswith('tide{"ok":')


@pytest.mark.parametrize("protocol", [None, *NEW])
def test_a_conversations_later_turn_uses_the_cache(server, run_on, protocol):
    stack, url, _ = server
    later = {"messages": [{"role": "user", "content": "And Spain?"}], "follows": True}
    session = run_on(url, protocol=protocol, prompts=[2 * LONG, later], **GREEDY)
    opening, reply = decodescope.report(session)["requests"]
    assert opening["text"] in session.body(1).decode().replace("\\n", "\n").replace('\\"', '"')
    assert reply["parent"] == 0 and reply["prompt_tokens"] > opening["prompt_tokens"] + 4
    if stack == "ollama":
        assert reply["cached_tokens"] is None
    else:
        assert reply["cached_tokens"] >= 128 > opening["cached_tokens"]
    assert "warm_cache" not in kinds(session)


@pytest.fixture
def server_for_agents(server, gguf):
    stack, url, model = server
    if stack == "llama.cpp":
        # Its texts depend on what it finds in its slots, which differs from one time to the next.
        with real_servers.llama_server(gguf, "--parallel", 1, "--no-cache-prompt") as url:
            yield stack, url, model
        return
    if stack == "vllm":
        yield server
        return
    # Ollama refuses tools unless the template has a place for them.
    template = (
        "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n"
        "{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    with ollama.Client(url) as client:
        client.create("agent", from_=model, template=template)
        yield stack, url, "agent"
        client.delete("agent")


def test_recorded_programs_get_the_same_replies_and_are_read(server_for_agents, cli, tmp_path):
    stack, url, model = server_for_agents
    programs = ["agent", "on_openai", "on_anthropic", *(["on_ollama"] if stack == "ollama" else [])]
    command = [sys.executable, applications.__file__, model, *programs]
    # The first time leaves the cache as the other two find it, which can change a text.
    for _ in range(1 if stack == "llama.cpp" else 2):
        direct = subprocess.run(command, env=os.environ | environment(url), capture_output=True)
    assert not direct.returncode, direct.stderr
    texts = json.loads(direct.stdout)
    done = cli("record", "-o", "a.h5", "--server", url, "--", *command)
    assert not done.returncode, done.stderr
    assert json.loads(done.stdout.splitlines()[0]) == texts

    session = decodescope.load(tmp_path / "a.h5")
    requests = decodescope.report(session)["requests"]
    assert [one["text"].replace("tide{", "{") for one in requests] == texts
    assert [one["parent"] for one in requests[:18]] == [None, *range(11), *[None] * 5, 16]
    assert {one["protocol"] for one in requests} >= {"chat", "completions", "responses", "messages"}
    assert not {one["finish_reason"] for one in requests} & {"error", "unread"}
    assert "Question 0" in session.text_in("renderings", "text", 11).decode()
    if stack == "vllm":
        assert requests[0]["tool_calls"] == ["tide"]
    if stack != "ollama":
        for request in (12, 14, 17):
            ids = session.text_in("renderings", "ids", request)
            assert len(ids) // 4 == requests[request]["prompt_tokens"]
