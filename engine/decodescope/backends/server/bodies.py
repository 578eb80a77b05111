"""A request's body: its settings in the server's fields, as its protocol spells them.

A pasted request's settings go in its own fields, since ours would hide a fault in those.
"""

from dataclasses import replace

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.formatting import listed
from decodescope.grammar.tools import AUTO
from decodescope.protocols.protocol import Body
from decodescope.session.info import PromptCheck
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY
from decodescope.spec.pasted.written import explain_ignored, ignored_fields, names_of, with_fields
from decodescope.spec.settings import with_values
from decodescope.stacks.request_fields import is_read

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
