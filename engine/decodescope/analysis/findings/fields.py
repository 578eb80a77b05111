"""Findings about the fields that an application sent: those unread, and those that do harm."""

import math
from collections.abc import Iterator
from typing import Any, cast

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.outputs import flags
from decodescope.session.session import Session
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY, WrittenField
from decodescope.spec.pasted.written import explain_ignored, ignored_fields, written_fields
from decodescope.stacks.request_fields import READS, Api

# Outside these, a model's text falls apart.
_SOUND_RANGES = {"sampling.repetition_penalty": (0.8, 1.8), "sampling.temperature": (-math.inf, 2)}
# Many clients send these in every request, and they ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto",),
    "sampling.presence_penalty": (0,),
    "sampling.frequency_penalty": (0,),
    "sampling.repetition_penalty": (1,),
    "sampling.top_p": (1,),
}


def field_findings(session: Session, request: int) -> Iterator[Finding]:
    server, stack = session.info.server, session.info.stack
    protocol = session.protocol(request)
    api = cast(Api, "openai" if protocol in ("chat", "completions") else protocol)
    fields = [
        field
        for field in written_fields(session.body_fields(request))
        if field.value not in (*_NEUTRAL.get(field.key, ()), [], {})
        # Each route has a place of its own for these, and the rendered prompt shows them.
        and field.key not in ("system", "tools", "template_args")
    ]
    ignored = []
    if server and stack and (reads := READS.get((stack, api))):
        ignored = ignored_fields(fields, reads)
        for field in ignored[:1]:
            kind = "grammar_ignored" if field.key == GRAMMAR_KEY else "setting_ignored"
            yield Finding(kind, explain_ignored(field, reads, server.title))
        wrong = "" if api == "ollama" else "options."
        if stack == "ollama" and not ignored and (lost := _lost_context(fields, wrong)):
            advice = "Put it in `options`." if api == "ollama" else "Set it in the Modelfile."
            yield Finding(
                "setting_ignored", f"Ollama does not read `{lost}` on this route.", advice
            )
    for field in fields:
        if field not in ignored and (harm := _harm_of(field, flags(session)["empty"][request])):
            yield Finding("harmful_setting", harm, f"Leave out `{field.path}`.")
            return


def _lost_context(fields: list[WrittenField], envelope: str) -> str | None:
    """Only Ollama's own routes read the size of the context, and only among their options."""
    paths = (field.path for field in fields if field.key == NO_KEY)
    return next((path for path in paths if path in ("num_ctx", f"{envelope}num_ctx")), None)


def _harm_of(field: WrittenField, is_empty: bool) -> str:
    if field.key == "stop" and is_empty and field.value in ("", [""]):
        return f"The output is empty, and `{field.path}` is an empty string, which matches at once."
    if field.key in _SOUND_RANGES and isinstance(field.value, int | float):
        low, high = _SOUND_RANGES[field.key]
        if not low <= field.value <= high:
            return f"`{field.path}` is {field.value:g}, so far from 1 that it spoils the text."
    return ""
