"""From messages as chats and data sets spell them to the turns that templates take."""

import json
from typing import Any

from decodescope.formatting import plain_name
from decodescope.protocols.messages import without_blocks
from decodescope.spec.prompt_sets.row import (
    NoUserTextError,
    Row,
    RowError,
    flag,
    unpacked,
)

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_NO_TEXT = "has a message that lacks a role, or text as its content."


def read_conversation(messages: Any, row: Row) -> dict[str, Any]:
    """A prompt's `messages`, and its `reference` if it ends with the answer that it expects."""
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise RowError("should have a list of messages, each with a role and a content.")
    turns = [read_turn(message, row) for message in without_blocks(messages)]
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        roles = list(dict.fromkeys(turn["role"] for turn in turns))
        problem = "has no text in a message whose role is user."
        if set(roles) <= {"system", "user", "assistant"}:
            raise NoUserTextError(problem)
        raise RowError(f"{problem} Its roles are: {', '.join(roles)[:200]}.")
    if turns[-1]["role"] != "assistant":
        return {"messages": turns}
    *earlier, answer = turns
    if answer.get("tool_calls"):
        # Its length depends on how the model spells a call.
        row.left_out.append("the tool call that ends a conversation")
        return {"messages": earlier}
    # A request's last words are for the model to go on from.
    goes_on = flag(row, "continue_final_message")
    if goes_on or (goes_on is None and row.has("model") and row.has("max_tokens")):
        return {"messages": earlier, "answer_start": answer["content"]}
    return {"messages": earlier, "reference": answer["content"]}


def text_of(content: Any) -> str:
    """Servers put a line break between the parts of a message."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RowError(_NO_TEXT)
    texts = []
    for part in content:
        if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            raise RowError(
                f"has a message with a part of the type {str(_type(part))[:40]}. Only text "
                "can be sent, so take that part out."
            )
        texts.append(text)
    return "\n".join(texts)


def read_turn(fields: dict[str, Any], row: Row) -> dict[str, Any]:
    message = Row(fields)
    role = message.take("role", "from")
    if not isinstance(role, str):
        raise RowError(_NO_TEXT)
    role = _ROLES.get(plain_name(role), plain_name(role))
    # Only its absence is a fault, since an answer can be empty.
    content = message.cells.get("content", message.cells.get("value"))
    message.take("content", "value")
    calls = message.take("tool_calls") or (
        [call] if (call := message.take("function_call")) else []
    )
    if role == "function_call":
        role, calls, content = "assistant", unpacked(content), ""
    calls = list(calls) if isinstance(calls, list) else [calls]
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    text = "" if calls and content is None else text_of(content)
    optional = {
        "tool_calls": list(map(_call, calls)) or None,
        "tool_call_id": message.take("tool_call_id"),
        "name": message.take("name", "tool_name"),
        "reasoning_content": message.take("reasoning_content", "reasoning", "thinking"),
    }
    row.left_out += [f"a message's {name}" for name in message.unused]
    # A turn remembers which fields it was given, and a set can have a million turns.
    given = {name: value for name, value in optional.items() if value is not None}
    return {"role": role, "content": text} | given


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else type(part).__name__


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("has a tool call with no name.")
    # An API sends them as a string of JSON, which a template would put in quotes.
    arguments = unpacked(function.get("arguments") or function.get("input") or {})
    if not isinstance(arguments, dict):
        raise RowError(f"has a call of {function['name'][:60]} whose arguments are no JSON object.")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
