"""Programs such as users have. Run as a script, it talks to wherever the SDKs' variables point."""

import http.client
import json
import sys
from contextlib import closing
from urllib.parse import urlsplit

TIDE = {
    "name": "tide",
    "description": "The tide at a port.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"enum": ["Hull", "Brest"]}},
        "required": ["port"],
        "additionalProperties": False,
    },
}


def user(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "stream": True} | fields


def post(url, route, body, headers=None):
    """By the standard library, apart from the code under test. With no body, it is a GET."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("POST" if data else "GET", route, data, headers)
        response = connection.getresponse()
        return response.status, response.read()


def agent(model, turns=12):
    """Every third turn must call the tool, on a server that can force that."""
    import openai

    client, said = openai.OpenAI(api_key="k"), []
    messages = [{"role": "system", "content": "You look up tides."}]
    for turn in range(turns):
        if messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": f"Question {turn}: the tide at Hull?"})
        must_call = turn % 3 == 0
        stream = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[{"type": "function", "function": TIDE | {"strict": True}}],
            tool_choice={"type": "function", "function": {"name": "tide"}} if must_call else "none",
            max_tokens=60 if must_call else 6,
            temperature=0,
            stream=True,
        )
        deltas = [event.choices[0].delta for event in stream if event.choices]
        calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
        text = "".join(delta.content or "" for delta in deltas)
        arguments = "".join(call.arguments or "" for call in calls)
        said.append(text + arguments)
        messages.append({"role": "assistant", "content": text})
        if arguments.rstrip().endswith("}"):
            function = {"name": "tide", "arguments": arguments}
            messages[-1]["tool_calls"] = [{"id": "c", "type": "function", "function": function}]
            messages.append({"role": "tool", "tool_call_id": "c", "content": "High at noon."})
    return said


def on_openai(model):
    import openai

    client, greedy = openai.OpenAI(api_key="k"), {"model": model, "temperature": 0}
    chat = client.chat.completions.create(messages=user("Hi")["messages"], max_tokens=4, **greedy)
    completion = client.completions.create(prompt="One, two,", max_tokens=4, **greedy)
    asked = {"input": "Name a sea.", "max_output_tokens": 4} | greedy
    events = client.responses.create(stream=True, **asked)
    streamed = "".join(one.delta for one in events if one.type == "response.output_text.delta")
    whole = client.responses.create(**asked).output_text
    return [chat.choices[0].message.content, completion.choices[0].text, streamed, whole]


def on_anthropic(model):
    import anthropic

    client, messages = anthropic.Anthropic(api_key="k"), user("Name a river.")["messages"]
    asked = {"model": model, "max_tokens": 4, "extra_body": {"temperature": 0}}
    first = client.messages.create(messages=messages, **asked).content[0].text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Another?"}]
    with client.messages.stream(messages=messages, **asked) as stream:
        return [first, "".join(stream.text_stream)]


def on_ollama(model):
    import ollama

    asked = {"model": model, "options": {"temperature": 0, "num_predict": 4}}
    parts = ollama.chat(messages=user("Name a lake.")["messages"], stream=True, **asked)
    text = "".join(part.message.content for part in parts)
    return [text, ollama.generate(prompt="Name a hill.", **asked).response]


if __name__ == "__main__":
    model, *programs = sys.argv[1:]
    print(json.dumps([text for name in programs for text in globals()[name](model)]))
