"""What the tests of servers ask, and how they read the advice that they then follow."""

import json
import re

import decodescope
from decodescope.stacks.cures import in_the_words_of

GREEDY = {"sampling": {"temperature": 0}, "max_tokens": 12}
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}]}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
JSON = {"format": "json", "text": json.dumps(SCHEMA)}
LONG = "Summarise this. " + "The tide came in and went out. " * 12


def first(session):
    return decodescope.report(session)["requests"][0]


def kinds(session):
    return [finding["kind"] for finding in decodescope.report(session)["findings"]]


def conversation(opening):
    """Four turns over a long system message, which begins with `opening(turn)`."""
    prompts, history = [], []
    for turn in range(1, 5):
        history.append({"role": "user", "content": f"What is tide number {turn}?"})
        prompts.append(
            {"messages": [{"role": "system", "content": opening(turn) + LONG}, *history]}
        )
        history.append({"role": "assistant", "content": "High."})
    return prompts


def words_of(advice):
    """Its options and fields, which stand in backticks."""
    return re.findall("`([^`]+)`", advice)


def advised(stack, change, drafter=""):
    return words_of(in_the_words_of(stack, {"it": change}, drafter))


def as_fields(stack, change, drafter=""):
    """Advice such as `options.top_k: 5`, as part of a request's body."""
    fields = {}
    for words in advised(stack, change, drafter):
        if ": " in words:
            path, _, value = words.partition(": ")
            *outer, name = path.split(".")
            (fields.setdefault(outer[0], {}) if outer else fields)[name] = json.loads(value)
    return fields
