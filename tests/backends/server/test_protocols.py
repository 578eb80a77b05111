"""Responses and Messages, held to the official SDKs: what they send, and what they read."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

import decodescope
from decodescope.errors import DecodescopeError
from decodescope.protocols.known import PROTOCOLS, protocol_at
from decodescope.spec.pasted.reading import read_pasted
from decodescope.spec.prompt_sets.reading import read_prompts
from served import JSON, SCHEMA, first
from stand_in import says

TOOL = {"name": "tide", "description": "Tells the tide.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": {"ok": True}}}
AGENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "Wait.", "tool_calls": [CALL], "reasoning_content": "Hm."},
    {"role": "tool", "content": "At six.", "tool_call_id": "c1"},
    {"role": "user", "content": "Sure?"},
]
RESPONSE = {
    **{"id": "r", "object": "response", "created_at": 1, "model": "m", "tools": [], "output": []},
    **{"parallel_tool_calls": True, "tool_choice": "auto", "status": "completed"},
}
USAGE = {
    **{"input_tokens": 9, "output_tokens": 5, "total_tokens": 14},
    "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 1},
}


def named(*events):
    return [f"event: {one['type']}\ndata: {json.dumps(one)}\n\n".encode() for one in events]


def responses_events(ending="completed", **facts):
    place = {"sequence_number": 0, "output_index": 0, "item_id": "i", "content_index": 0}
    call = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": ""}
    response = RESPONSE | {"status": ending, "usage": USAGE} | facts
    return [
        place | {"type": "response.created", "response": RESPONSE | {"status": "in_progress"}},
        place | {"type": "response.reasoning_text.delta", "delta": "Hmm."},
        place | {"type": "response.output_text.delta", "delta": "Hi", "logprobs": []},
        place | {"type": "response.output_text.done", "text": "Hi", "logprobs": []},
        place | {"type": "response.output_item.added", "item": call},
        place | {"type": "response.function_call_arguments.delta", "delta": "{}"},
        place | {"type": f"response.{ending}", "response": response},
    ]


def messages_events(reason="tool_use"):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
    opening = {"id": "i", "type": "message", "role": "assistant", "model": "m", "content": []}
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, "thinking", "thinking", "Hmm."),
        ({"type": "text", "text": ""}, "text", "text", "Hi"),
        (
            {"type": "tool_use", "id": "c", "name": "tide", "input": {}},
            "input_json",
            "partial_json",
            "{}",
        ),
    ]
    events = [
        {"type": "message_start", "message": opening | {"usage": usage | {"output_tokens": 1}}}
    ]
    for index, (block, kind, field, text) in enumerate(blocks):
        delta = {"type": f"{kind}_delta", field: text}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "ping"},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
    return [*events, {"type": "message_delta"} | ending, {"type": "message_stop"}]


def streaming(events):
    return lambda body: [0.0, *named(*events)]


def test_the_scripts_are_streams_that_the_sdks_read(stand_in):
    for event in responses_events():
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    client = anthropic.Anthropic(base_url=stand_in(streaming(messages_events())).url, api_key="k")
    with client.messages.stream(model="m", max_tokens=9, messages=AGENT[1:2]) as stream:
        message = stream.get_final_message()
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    # The SDK has put the whole reply together, and that is read as its stream is.
    whole = PROTOCOLS["messages"].read_reply(message.to_json().encode())
    assert (whole.reasoning, whole.text, whole.calls) == ("Hmm.", "Hitide", ((2, "tide"),))
    assert (whole.count, whole.figures) == (5, {"prompt_tokens": 9, "cached_tokens": 4})


@pytest.mark.parametrize(
    ("protocol", "events"), [("responses", responses_events()), ("messages", messages_events())]
)
def test_reasoning_text_calls_and_counts_are_read(stand_in, run_on, protocol, events):
    server = stand_in(streaming(events))
    request = first(run_on(server.url, "a-key-of-mine", protocol=protocol))
    names = ("protocol", "reasoning", "text", "prompt_tokens", "cached_tokens", "output_tokens")
    assert [request[name] for name in names] == [protocol, "Hmm.", "Hitide{}", 9, 4, 5]
    sent = server.received[-1]
    assert (sent.path, request["finish_reason"]) == (f"/v1/{protocol}", "eos")
    keys = {"x-api-key": "a-key-of-mine", "anthropic-version": "2023-06-01"}
    assert (keys.items() <= sent.headers.items()) == (protocol == "messages")


@pytest.mark.parametrize(
    ("protocol", "events", "reason"),
    [
        (
            "responses",
            responses_events("incomplete", incomplete_details={"reason": "max_output_tokens"}),
            "length",
        ),
        (
            "responses",
            responses_events("incomplete", incomplete_details={"reason": "content_filter"}),
            "error",
        ),
        ("responses", responses_events("incomplete"), "error"),
        ("responses", responses_events("failed", error={"message": "Out of memory"}), "error"),
        ("responses", responses_events()[:-1], "error"),
        ("messages", messages_events("max_tokens"), "length"),
        ("messages", messages_events("stop_sequence"), "stop"),
        ("messages", messages_events("refusal"), "error"),
        (
            "messages",
            [*messages_events()[:4], {"type": "error", "error": {"message": "Busy"}}],
            "error",
        ),
        ("messages", [*messages_events()[:-2], {"type": "message_stop"}], "error"),
    ],
)
def test_only_a_known_ending_is_a_success(stand_in, run_on, protocol, events, reason):
    assert (
        first(run_on(stand_in(streaming(events)).url, protocol=protocol))["finish_reason"] == reason
    )


def sent_by_the_sdk(server, protocol):
    """The agent's conversation, spelled as each vendor's documents spell it."""
    if protocol == "responses":
        thought = [{"type": "reasoning_text", "text": "Hm."}]
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
            {"type": "reasoning", "id": "rs", "summary": [], "content": thought},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait."}],
            },
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"ok": true}'},
            {"type": "function_call_output", "call_id": "c1", "output": "At six."},
            {"role": "user", "content": "Sure?"},
        ]
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="k").responses.create(
            model="m",
            instructions="Be brief.",
            input=items,
            tools=[{"type": "function"} | TOOL],
            text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
            max_output_tokens=7,
            stream=True,
        ).close()
        return server.received[-1]
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c1", "name": "tide", "input": {"ok": True}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "At six."}
    anthropic.Anthropic(base_url=server.url, api_key="k").messages.create(
        model="m",
        system=[{"type": "text", "text": "Be brief."}],
        messages=[
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": answer},
            {"role": "user", "content": [result, {"type": "text", "text": "Sure?"}]},
        ],
        tools=[{"name": "tide", "description": "Tells the tide.", "input_schema": SCHEMA}],
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        max_tokens=7,
        stream=True,
    ).close()
    return server.received[-1]


@pytest.mark.parametrize("protocol", ["responses", "messages"])
@pytest.mark.parametrize("writer", ["the SDK", "ours"])
def test_a_request_is_read_alike_from_a_log_and_a_paste(
    stand_in, run_on, tmp_path, protocol, writer
):
    server = stand_in(lambda body: says("a"))
    if writer == "ours":
        asked = {"prompts": [{"messages": AGENT}], "tools": [TOOL], "grammar": JSON}
        session = run_on(server.url, protocol=protocol, max_tokens=7, keep_cache=True, **asked)
        assert json.loads(session.body(0)) == server.bodies[-1]
    sent = server.received[-1] if writer == "ours" else sent_by_the_sdk(server, protocol)
    assert protocol_at(sent.path).name == protocol
    rows = [sent.body, {"url": sent.path, "body": sent.body}]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for prompt in read_prompts(log):
        assert prompt.model_dump(mode="json", exclude_defaults=True)["messages"] == AGENT
        own = prompt.settings
        assert (own["max_tokens"], json.loads(own["grammar.text"])) == (7, SCHEMA)
        assert TOOL.items() <= own["tools"][0]["function"].items()
    spec, _ = read_pasted(json.dumps(sent.body)).resolve({}, "server")
    assert (spec.protocol, spec.max_tokens, json.loads(spec.grammar.text)) == (protocol, 7, SCHEMA)
    assert spec.prompts[0].messages[-4:] == prompt.messages[-4:]


@pytest.mark.parametrize(
    ("owner", "settings", "words"),
    [
        ("vllm", {"protocol": "messages", "sampling": {"seed": 1}}, "seed in Messages"),
        ("llamacpp", {"protocol": "messages", "sampling": {"min_p": 0.2}}, "min_p in Messages"),
        ("llamacpp", {"protocol": "messages", "grammar": JSON}, "JSON Schema grammar in Messages"),
        ("someone", {"protocol": "responses", "stop": ["a"]}, "stop in Responses"),
        ("someone", {"protocol": "responses", "raw": True}, "is no chat"),
    ],
)
def test_what_a_route_does_not_read_is_refused(stand_in, run_on, owner, settings, words):
    server = stand_in(streaming([]), owner)
    with pytest.raises(DecodescopeError, match=words):
        run_on(server.url, **settings)
    assert not server.bodies


def test_a_url_that_ends_in_a_route_chooses_its_protocol(stand_in, run_on):
    server = stand_in(streaming(messages_events()))
    data = decodescope.report(run_on(f"{server.url}/v1/messages"))
    assert data["run"]["spec"]["protocol"] == data["requests"][0]["protocol"] == "messages"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "messages",
            {
                "messages": AGENT[1:2],
                "max_tokens": 9,
                "thinking": {"type": "adaptive"},
                "output_config": {"effort": "high"},
            },
        ),
        (
            "responses",
            {"input": "Hi", "parallel_tool_calls": False, "reasoning": {"effort": "low"}},
        ),
    ],
)
def test_a_coding_agents_switches_are_sent_as_written(stand_in, tmp_path, route, body):
    server = stand_in(streaming(messages_events()), "vllm")
    spec, _ = read_pasted(f"curl http://host:1/v1/{route} -d '{json.dumps(body)}'").resolve(
        {}, "server"
    )
    with decodescope.Server(server.url) as backend:
        backend.run(spec, tmp_path / "a.h5")
    sent = server.bodies[0]
    assert {name: sent[name] for name in body.keys() - {"input"}}.items() <= body.items()
    assert "chat_template_kwargs" not in sent
