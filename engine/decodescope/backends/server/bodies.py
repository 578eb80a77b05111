"""A request's body: its settings in the server's fields, as its protocol spells them.

A pasted request's settings go in its own fields, since ours would hide a fault in those.
"""

from dataclasses import replace

import msgspec

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.formatting import listed
from decodescope.grammar.tools import AUTO
from decodescope.protocols.known import PROTOCOLS
from decodescope.protocols.protocol import Body, Protocol, as_object
from decodescope.session.info import PromptCheck
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY
from decodescope.spec.own_settings import OWN_KEYS, SEED_KEY, with_own
from decodescope.spec.pasted.written import (
    explain_ignored,
    ignored_fields,
    names_of,
    other_names_of,
    with_fields,
)
from decodescope.spec.recorded import WITH_OWN_GRAMMARS, read_recorded
from decodescope.spec.settings import SETTINGS, value_of, with_values
from decodescope.stacks.request_fields import STANDARD_READS, is_read

# Every route reads these.
_BASIC = ("model", "stream", "input", "messages", "prompt", "suffix")
# We send these unasked, or say in a finding that they had no effect. A route may go without them.
_DISPENSABLE = (
    *("stream_options", "store", "truncate", "cache_prompt", "cache_salt", "dynatemp_range"),
    *("timings_per_token", "post_sampling_probs", "return_token_ids"),
    *("return_spec_tokens_details", "min_tokens", "ignore_eos"),
)


def write_request(dialect: Dialect, request: Request) -> tuple[str, Body]:
    """Its path and its body. What the server is known to ignore is refused."""
    written, protocol = dialect.written_fields(request), dialect.protocol_of(request)
    dialect.check(request, unchecked={field.key for field in written})
    if any(field.key == "system" and field.value == request.spec.system for field in written):
        request = replace(request, spec=with_values(request.spec, {"system": ""}))
    route, body = protocol.write_request(_common_form(dialect, request))
    for name in (name for field in written for name in names_of(field.key)):
        for fields in (body, body.get("options", {})):
            fields.pop(name, None)
    base = dialect.address.api if protocol.is_under_v1 else dialect.address.root
    return base + route, with_fields(_only_what_is_read(dialect, body), written)


def write_again(dialect: Dialect, request: Request) -> tuple[str, bytes]:
    """A recorded request, byte for byte. Only the fields of settings that were changed differ."""
    recorded, protocol = request.prompt.recorded, dialect.protocol_of(request)
    assert recorded
    path, data = dialect.address.path_of(recorded.route), recorded.body.encode(errors="replace")
    if (body := as_object(data)) is None:
        return path, data
    prompt = read_recorded(protocol, body).model_copy(update={"recorded": recorded})
    seed, spec = prompt.settings.get(SEED_KEY), with_own(WITH_OWN_GRAMMARS, prompt.settings)
    original = Request(spec, prompt, seed)
    changed = {} if request.spec.model == recorded.model else {"model": dialect.model.id}
    if _demands(request) == _demands(original):
        return path, msgspec.json.encode(body | changed) if changed else data
    dialect = dialect.speaking(protocol)
    before, after = (
        protocol.write_request(_common_form(dialect, one))[1] for one in (original, request)
    )
    _check_changes(dialect, request, original)
    news = {name: value for name, value in after.items() if before.get(name) != value}
    after = before | _only_what_is_read(dialect, news) | dict.fromkeys(before.keys() - after.keys())
    return path, msgspec.json.encode(
        _patched(body, before, _with_own_messages(body, before, after)) | changed
    )


def _with_own_messages(body: Body, before: Body, after: Body) -> Body:
    """A new system message goes before the application's own, since ours hold only their text."""
    name = "input" if "input" in before else "messages"
    if name not in before or after[name][1:] != before[name]:
        return after
    system = after[name][0]
    if isinstance(body.get(name), list):
        return after | {name: [system, *body[name]]}
    # Ollama's /api/generate has no messages.
    return after if name in body else after | {name: before[name], "system": system["content"]}


def _check_changes(dialect: Dialect, request: Request, original: Request) -> None:
    """What the application itself asked for is the server's to refuse."""
    if request.spec.grammar != original.spec.grammar:
        dialect.check(request, unchecked=())
        return
    same = [
        key
        for key in OWN_KEYS
        if key in SETTINGS and value_of(request.spec, key) == value_of(original.spec, key)
    ]
    off = {key: SETTINGS[key].default for key in same if key.startswith("sampling.")}
    seed = None if request.seed == original.seed else request.seed
    changes = replace(request, spec=with_values(request.spec, off), seed=seed)
    dialect.check(changes, unchecked={GRAMMAR_KEY, *same})


def _demands(request: Request) -> object:
    spec, prompt = request.spec, request.prompt
    settings = [value_of(spec, key) for key in OWN_KEYS if key in SETTINGS and key != SEED_KEY]
    grammar = spec.grammar and (spec.grammar.format, spec.grammar.text)
    content = request.turns if request.is_chat else (request.raw_prompt, prompt.suffix)
    given = {*spec.left_to_stack}, request.seed, request.top_logprobs
    return settings, grammar, request.stops, content, given


def _patched(body: Body, before: Body, after: Body) -> Body:
    """Makes the change from `before` to `after` in a body that may spell its fields otherwise."""
    body = dict(body)
    for name, value in after.items():
        if value == before.get(name):
            continue
        if name == "options":
            removed = dict.fromkeys(before[name].keys() - value.keys())
            body[name] = _patched(body.get(name) or {}, before[name], value | removed)
            continue
        for other in (name, *other_names_of(name)):
            body.pop(other, None)
        if value is not None:
            body[name] = value
    return body


def to_be_rendered(dialect: Dialect, request: Request, data: bytes) -> tuple[Protocol, Body]:
    """Servers render only chats, into which they translate Responses and Messages as we do."""
    protocol = dialect.protocol_of(request)
    if protocol.name not in STANDARD_READS:
        return protocol, as_object(data) or {}
    chat = PROTOCOLS["chat"]
    fields = {"model": dialect.model.id} | _chat_fields(dialect.speaking(chat), request)
    fields.pop("tool_choice", None)
    return chat, chat.write_request(fields)[1]


def _common_form(dialect: Dialect, request: Request) -> Body:
    spec = request.spec
    body: Body = {
        "model": dialect.model.id,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": spec.max_tokens,
        **request.given("temperature", "top_p"),
    }
    if request.seed is not None:
        body["seed"] = request.seed
    if request.stops:
        body["stop"] = request.stops
    if request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if spec.grammar:
        body |= dialect.grammar_fields(request)
    if request.is_chat:
        body |= _chat_fields(dialect, request)
    else:
        body["prompt"] = request.raw_prompt
    if request.is_infill:
        body["suffix"] = request.prompt.suffix
    return body | dialect.own_fields(request)


def _chat_fields(dialect: Dialect, request: Request) -> Body:
    spec = request.spec
    fields: Body = {
        "messages": [turn.model_dump(mode="json", exclude_defaults=True) for turn in request.turns]
    }
    if spec.tools:
        fields |= {"tools": dialect.tools(request), "tool_choice": dialect.tool_choice(request)}
    if spec.template_args:
        fields |= dialect.template_fields(request)
    return fields | (dialect.prefill_fields() if request.prompt.answer_start else {})


def _only_what_is_read(dialect: Dialect, body: Body) -> Body:
    if not (reads := dialect.limited_to):
        return body
    kept = {}
    for name, value in body.items():
        is_free_choice = name == "tool_choice" and value in (AUTO, {"type": AUTO})
        if name in (*_BASIC, "logprobs", "top_logprobs") or is_read(reads, name, value):
            kept[name] = value
        elif not (name in _DISPENSABLE or is_free_choice or dialect.is_default(name, value)):
            raise dialect.lacks(name)
    return kept


def unsent_field_notes(dialect: Dialect, request: Request) -> list[str]:
    names = [field.path for field in request.spec.as_written if field.key == NO_KEY]
    if not names or dialect.written_fields(request):
        return []
    return [f"The pasted request is for another server's routes, so it lost {listed(names)}."]


def ignored_field_checks(dialect: Dialect, requests: list[Request]) -> list[PromptCheck]:
    # Its message, and whether it is about the grammar.
    affected: dict[tuple[str, bool], list[int]] = {}
    for number, request in enumerate(requests):
        if reads := dialect.reads(dialect.api_of(request)):
            for field in ignored_fields(dialect.written_fields(request), reads):
                message = explain_ignored(field, reads, dialect.title)
                affected.setdefault((message, field.key == GRAMMAR_KEY), []).append(number)
    return [
        PromptCheck(
            kind="grammar_ignored" if is_grammar else "setting_ignored",
            requests=tuple(numbers),
            message=message,
        )
        for (message, is_grammar), numbers in affected.items()
    ]
