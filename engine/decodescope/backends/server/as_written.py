"""Sends a pasted request's settings in its own fields. Ours would hide a fault in those."""

from dataclasses import replace
from typing import Any, cast

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.formatting import listed
from decodescope.session.info import PromptCheck
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY
from decodescope.spec.pasted.written import explain_ignored, ignored_fields, names_of, with_fields
from decodescope.spec.settings import with_values
from decodescope.stacks.facts import StackName
from decodescope.stacks.request_fields import READS


def encode_as_written(dialect: Dialect, request: Request) -> tuple[str, dict[str, Any]]:
    """The request's path and its body."""
    written = dialect.written_fields(request)
    dialect.check(request, unchecked={field.key for field in written})
    if any(field.key == "system" and field.value == request.spec.system for field in written):
        request = replace(request, spec=with_values(request.spec, {"system": ""}))
    path, body = dialect.encode(request)
    for name in (name for field in written for name in names_of(field.key)):
        for fields in (body, body.get("options", {})):
            fields.pop(name, None)
    return path, with_fields(body, written)


def unsent_field_notes(dialect: Dialect, request: Request) -> list[str]:
    names = [field.path for field in request.spec.as_written if field.key == NO_KEY]
    if not names or dialect.written_fields(request):
        return []
    return [f"The pasted request is for another server's routes, so it lost {listed(names)}."]


def ignored_field_checks(dialect: Dialect, requests: list[Request]) -> list[PromptCheck]:
    # Its message, and whether it is about the grammar.
    affected: dict[tuple[str, bool], list[int]] = {}
    for number, request in enumerate(requests):
        if reads := READS.get((cast(StackName, dialect.kind), dialect.api_of(request))):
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
