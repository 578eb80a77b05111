"""Reads the body of a request, alone or in a curl command. Its URL is only ever looked at."""

import json
import re
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, expand_home, read_text
from decodescope.grammar.sources.documents import without_repeats
from decodescope.protocols.known import PROTOCOLS, protocol_of
from decodescope.spec.declaration import Changes, validated
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.groups.written import WrittenField
from decodescope.spec.pasted.fields import KNOWN_FIELDS, take_fields
from decodescope.spec.pasted.setup import PastedSetup
from decodescope.spec.pasted.shell import Word
from decodescope.spec.pasted.written import written_fields
from decodescope.spec.prompt_sets.conversations import read_conversation, text_of
from decodescope.spec.prompt_sets.request_fields import unsupported
from decodescope.spec.prompt_sets.row import Row, in_common_form, request_in
from decodescope.spec.settings import FIELDS
from decodescope.stacks.facts import STACKS, StackName
from decodescope.stacks.request_fields import STANDARD_READS, Api

CURL = re.compile(r"(?i)(.*[/\\])?curl(\.exe)?")
_BODY_OPTION = re.compile(
    r"(?:-[sSkLNvif]*d|--data(?:-raw|-binary|-ascii)?|--json)(?:=?(.+))?", re.S
)
# The first that fits counts: a route or a port that only one stack uses, then a field, and then a
# port that many programs use.
_SIGNS: list[tuple[StackName, str]] = [
    ("ollama", r"/api/(chat|generate)\b"),
    ("llama.cpp", r"(?<!v1)(?<!chat)/(completions?|infill)\b"),
    ("ollama", r":11434\b"),
    ("sglang", r":30000\b"),
    ("ollama", r"^(options|keep_alive|think|num_\w+)$"),
    ("llama.cpp", r"^(n_predict|n_probs|samplers|cache_prompt|repeat_\w+|(dry|xtc)_\w+|grammar)$"),
    ("llama.cpp", r"^(mirostat|top_n_sigma|typical_p|id_slot|input_prefix)$"),
    ("sglang", r"^(ebnf|regex)$"),
    ("vllm", r"^(guided_\w+|structured_outputs|repetition_penalty|min_tokens)$"),
    ("llama.cpp", r":8080\b"),
    ("vllm", r":8000\b"),
]
_IN_RUN_FILES_TOO = {
    *("model", "prompt", "system", "suffix", "raw", "stop", "max_tokens", "min_tokens"),
    *("tools", "tool_choice", "grammar"),
}


def is_request(document: Any) -> bool:
    """Whether it has a field that a run file has not, and none that only a run file has."""
    if not isinstance(document, dict) or document.keys() & (FIELDS.keys() - _IN_RUN_FILES_TOO):
        return False
    only_in_requests = {"messages", "input", "stream", "response_format", "input_prefix", "body"}
    names = {*document, *Row(document).cells}
    return bool(names & (KNOWN_FIELDS | only_in_requests) - _IN_RUN_FILES_TOO)


def parse_body(text: str) -> dict[str, Any]:
    try:
        # As text, NaN is refused by its setting. As a number, a row takes it for an empty cell.
        body = json.loads(text, object_pairs_hook=without_repeats, parse_constant=str, strict=False)
    except (ValueError, RecursionError) as error:
        raise DecodescopeError(f"The body of the request is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise DecodescopeError("The body of the request should be a JSON object.")
    return body


def read_curl(words: list[Word], folder: Path) -> PastedSetup:
    bodies = []
    for word, following in zip(words, [*words[1:], Word("")], strict=True):
        if match := _BODY_OPTION.fullmatch(word.text):
            bodies.append(word._replace(text=match[1]) if match[1] else following)
    if len(bodies) != 1:
        raise DecodescopeError("The curl command should have one JSON body, after -d or --json.")
    body = bodies[0].value_for("the body")
    if body == "@-" and Word("<<") in words:
        body = words[words.index(Word("<<")) + 1].value_for("the body")
    elif body.startswith("@"):
        body = read_text(folder / expand_home(body[1:]), MAX_TEXT_LENGTH)
    urls = (word.text for word in words if re.fullmatch(r"[^\s{@]\S*/\w\S*", word.text))
    routes = (url for url in urls if re.search(r"://|:\d+/|/(v1|api)/|/completion|/infill", url))
    setup = read_request(parse_body(body), next(routes, ""))
    setup.unused.append("the URL and curl's options")
    return setup


def read_request(body: dict[str, Any], url: str = "") -> PastedSetup:
    # A line of a batch file names its route.
    url = url or str(Row(body).take("url") or "")
    if not url and request_in(body).keys() & {"input", "messages", "prompt"} == {"input"}:
        url = PROTOCOLS["responses"].usual_route
    row = Row(in_common_form(body, url))
    row.used.update(("url", "custom_id"))
    stack = _stack_of(url, [*body, *row.cells])
    settings = _prompt(row)
    if "prompt" in settings and "prompt" in row.used and stack != "ollama":
        # Only Ollama's own route puts a prompt through the chat template.
        settings["raw"] = True
    if (model := row.take("model")) is not None:
        settings["model"] = model
    if "stop" in row.cells:
        row.used.add("stop")
        settings["stop"] = row.cells["stop"] or ()
    arguments = template_arguments(row)
    own, unused = take_fields(row, stack)
    if arguments and isinstance(others := own.get("template_args", {}), dict):
        own["template_args"] = arguments | others
    title = f"a request to {STACKS[stack].title}" if stack else "a request in OpenAI's form"
    api = _api_of(body, stack, url, settings)
    written = _to_send_as_written(body, url, unused)
    return PastedSetup(title, settings | own, unused, api=api, written=written)


def _to_send_as_written(
    body: dict[str, Any], url: str, unused: list[str]
) -> tuple[WrittenField, ...]:
    is_for_a_chat = re.search(r"/chat/completions|/api/chat", url)
    return tuple(
        field
        for field in written_fields(body)
        if is_for_a_chat or field.key not in ("system", "tools")
        # Its list of samplers may have left this stage out.
        if not field.key.startswith("sampling.") or field.key.rpartition(".")[2] not in unused
    )


def _api_of(body: dict[str, Any], stack: StackName | None, url: str, settings: Changes) -> Api:
    protocol = protocol_of(request_in(body), url)
    if protocol and protocol.name in STANDARD_READS:
        return protocol.name
    if re.search(r"/v1/|/chat/completions", url):
        return "openai"
    if stack == "llama.cpp" and (settings.get("raw") or "prefix" in settings):
        return "llama.cpp"
    return "ollama" if stack == "ollama" else "openai"


def _stack_of(url: str, fields: list[str]) -> StackName | None:
    for stack, sign in _SIGNS:
        if any(re.search(sign, text) for text in (url, *fields)):
            return stack
    return None


def _prompt(row: Row) -> Changes:
    settings: Changes = {}
    if (system := row.take("system")) is not None:
        settings["system"] = text_of(system)
    prompt = row.take("messages", "prompt", "input_prefix")
    if (suffix := row.take("suffix", "input_suffix")) is not None or "input_prefix" in row.used:
        return settings | {"prefix": prompt or "", "suffix": suffix or ""}
    if isinstance(prompt, str):
        return settings | {"prompt": prompt}
    if prompt is None:
        return settings
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return settings | {"prompts": [validated(Prompt, {"ids": prompt})]}
    if isinstance(prompt, list) and all(isinstance(text, str) for text in prompt):
        return settings | {"prompts": prompt, "raw": True}
    return settings | _conversation(prompt, row)


def _conversation(messages: Any, row: Row) -> Changes:
    """A single question stays a plain prompt, which the form can edit."""
    conversation = read_conversation(messages, row)
    if "reference" in conversation:
        if row.cells.get("continue_final_message") is False:
            raise unsupported("continue_final_message: false, after the assistant's message,")
        conversation["answer_start"] = conversation.pop("reference")
    prompt = validated(Prompt, conversation)
    roles = [turn.role for turn in prompt.messages]
    if prompt.answer_start or roles not in (["user"], ["system", "user"]):
        return {"prompts": [prompt]}
    keys = ("system", "prompt")[-len(roles) :]
    return {key: turn.content for key, turn in zip(keys, prompt.messages, strict=True)}


def template_arguments(row: Row) -> dict[str, Any]:
    switches = (row.take("think"), row.take("reasoning_effort"))
    return {
        "enable_thinking" if isinstance(value, bool) else "reasoning_effort": value
        for value in switches
        if value is not None
    }
