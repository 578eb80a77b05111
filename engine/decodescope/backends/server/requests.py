"""A run's requests as a server is to get them, and what a reader must know about that."""

import secrets
from typing import NamedTuple

from decodescope.backends.checks import empty_schema_checks
from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.errors import DecodescopeError, GrammarError
from decodescope.formatting import counted
from decodescope.grammar.languages import language_of
from decodescope.grammar.syntax import check_syntax
from decodescope.session.info import PromptCheck
from decodescope.spec.own_settings import request_grammars, request_seed, with_own
from decodescope.spec.run_spec import RunSpec


class Workload(NamedTuple):
    requests: list[Request]
    # Whether another request goes before each, to push the last prompt out of the cache.
    clears_the_cache: bool
    checks: list[PromptCheck]
    notes: list[str]


def make_workload(spec: RunSpec, dialect: Dialect) -> Workload:
    is_serial = spec.concurrency == 1
    clears = is_serial and not spec.keep_cache and dialect.cache_clearer("") is not None
    requests = []
    for number, prompt in enumerate(spec.all_prompts):
        salt = "" if spec.keep_cache else secrets.token_hex(16)
        length = len(prompt.text or prompt.prefix or "") + len(spec.system)
        length += sum(len(turn.content) for turn in prompt.messages)
        shortest = dialect.shortest_cached
        needs_prefix = salt and not clears and shortest is not None and length >= max(shortest, 1)
        request = Request(
            with_own(spec, prompt.settings),
            prompt,
            request_seed(spec, number),
            salt,
            f"{salt[:6]}\n" if needs_prefix else "",
        )
        own = request.spec
        if not request.is_chat and (own.system or own.tools or own.template_args):
            raise DecodescopeError(
                f"{prompt.title(number)} is raw text, and a system message, tools and template "
                "arguments need a chat. Leave them out, or send it as a chat."
            )
        requests.append(request)
    caveats = (caveat for request in requests for caveat in dialect.caveats(request))
    notes = [*spec.notes_on_columns, *dict.fromkeys(caveats), *_check_grammars(spec)]
    if any(request.unique_prefix for request in requests):
        notes.append(
            "This server's prompt cache cannot be turned off, so prompts that it might hold "
            "began with six random characters and a line break. --keep-cache leaves them out."
        )
    checks = [*_unheld_lengths(requests, dialect), *empty_schema_checks(spec)]
    return Workload(requests, clears, checks, notes)


def _check_grammars(spec: RunSpec) -> list[str]:
    """llama-server takes a grammar that it cannot parse, and runs without it."""
    unread = 0
    for grammar, requests in request_grammars(spec).items():
        try:
            check_syntax(grammar.format, grammar.text)
        except GrammarError as error:
            # llama.cpp reads those, though we do not.
            if "token references" not in str(error):
                whose = "" if grammar == spec.grammar else f"In request {requests[0]}: "
                raise GrammarError(f"{whose}{error}") from error
        if language_of(grammar.format, grammar.text) is None:
            unread += len(requests)
    if not unread:
        return []
    return [
        f"The grammar of {counted(unread, 'request')} cannot be parsed here, so those outputs "
        "were not checked."
    ]


def _unheld_lengths(requests: list[Request], dialect: Dialect) -> list[PromptCheck]:
    unheld = [
        number for number, request in enumerate(requests) if not dialect.holds_length(request)
    ]
    if not unheld:
        return []
    but = ", unless it equals the token limit" if dialect.has_ignore_eos else ""
    message = (
        f"{dialect.title} cannot enforce a minimum length{but}. So that setting had no effect on "
        f"{counted(len(unheld), 'request')}."
    )
    return [PromptCheck(kind="setting_ignored", requests=tuple(unheld), message=message)]
