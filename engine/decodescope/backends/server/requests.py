"""A run's requests as a server is to get them, and what a reader must know about that."""

import secrets
from typing import NamedTuple

from decodescope.backends.checks import empty_schema_checks
from decodescope.backends.server.bodies import ignored_field_checks, unsent_field_notes
from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link.redaction import HIDDEN
from decodescope.backends.server.warm_up import count_left_to_compile
from decodescope.errors import DecodescopeError, GrammarError
from decodescope.formatting import counted
from decodescope.grammar.languages import language_of
from decodescope.grammar.syntax import check_syntax
from decodescope.protocols.known import PROTOCOLS
from decodescope.session.info import PromptCheck
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.own_settings import SEED_KEY, request_grammars, request_seed, with_own
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.shared_prefixes import Novelty, novelties, prompt_as_text

# So many characters can be the same by chance, as in "The ".
_SHARED_BY_CHANCE = 16


class Workload(NamedTuple):
    requests: list[Request]
    # Whether another request goes before each, to push the last prompt out of the cache.
    clears_the_cache: bool
    checks: list[PromptCheck]
    notes: list[str]


def make_workload(spec: RunSpec, dialect: Dialect) -> Workload:
    if spec.is_a_recording:
        return _as_recorded(spec, dialect)
    is_serial = spec.concurrency == 1
    clears = is_serial and not spec.keep_cache and dialect.cache_clearer(spec, "") is not None
    shortest = None if spec.keep_cache or clears else dialect.shortest_cached
    salt, shares = secrets.token_hex(16), novelties(spec) if spec.keep_cache else []
    requests: list[Request] = []
    for number, prompt in enumerate(spec.all_prompts):
        own = with_own(spec, prompt.settings)
        # The turns of one conversation always share the cache, as a real user's do.
        if not spec.keep_cache and not prompt.follows:
            salt = secrets.token_hex(16)
        # A short first turn may grow into a long conversation.
        is_continued = any(later.follows for later in spec.prompts[number + 1 : number + 2])
        needs_prefix = shortest is not None and (
            is_continued or _length(own, prompt) >= max(shortest, 1)
        )
        has_seed = dialect.seeds_for_free or SEED_KEY not in own.left_to_stack
        request = Request(
            own,
            prompt,
            request_seed(spec, number) if has_seed else None,
            salt,
            # What a cache holds of a prompt that is new to this run is from before it.
            reads_the_cache=prompt.follows
            or (spec.keep_cache and _is_worth_caching(shares[number])),
            unique_prefix=f"{salt[:6]}\n" if needs_prefix and not prompt.follows else "",
        )
        _check_for_a_chat(own, request, number)
        if not request.is_chat and spec.protocol:
            raise DecodescopeError(
                f"{prompt.title(number)} is no chat, and {PROTOCOLS[spec.protocol].title} takes "
                "only those. Leave out the protocol, or send it as a chat."
            )
        requests.append(request)
    caveats = (caveat for request in requests for caveat in dialect.caveats(request))
    notes = [*spec.notes_on_columns, *dict.fromkeys(caveats), *_check_grammars(spec)]
    if any(request.unique_prefix for request in requests):
        notes.append(
            "This server's prompt cache cannot be turned off, so prompts that it might hold "
            "began with six random characters and a line break. To leave them out, keep the cache."
        )
    if count := count_left_to_compile(dialect, requests):
        notes.append(
            f"The TTFT of {counted(count, 'request')} includes compiling a grammar of its own, "
            "unless the server had seen that one before."
        )
    notes += unsent_field_notes(dialect, requests[0])
    checks = [
        *ignored_field_checks(dialect, requests),
        *_unheld_lengths(requests, dialect),
        *empty_schema_checks(spec),
    ]
    return Workload(requests, clears, checks, notes)


def _as_recorded(spec: RunSpec, dialect: Dialect) -> Workload:
    if not spec.keep_cache:
        raise DecodescopeError(
            "A recording's bodies are sent unchanged, so they cannot bypass the prompt cache. "
            "Keep the cache, or give a protocol to have them written anew."
        )
    requests = []
    for number, prompt in enumerate(spec.prompts):
        own = with_own(spec, prompt.settings)
        seed = None if SEED_KEY in own.left_to_stack else request_seed(spec, number)
        requests.append(Request(own, prompt, seed))
        _check_for_a_chat(spec, requests[-1], number)
    notes = []
    if count := sum(HIDDEN in one.recorded.body for one in spec.prompts if one.recorded):
        notes.append(f"In {counted(count, 'request')}, {HIDDEN} was sent in the place of a key.")
    return Workload(requests, False, _unheld_lengths(requests, dialect), notes)


def _check_for_a_chat(given: RunSpec, request: Request, number: int) -> None:
    if not request.is_chat and (given.system or given.tools or given.template_args):
        raise DecodescopeError(
            f"{request.prompt.title(number)} is raw text, and a system message, tools and template "
            "arguments need a chat. Leave them out, or send it as a chat."
        )


def _length(spec: RunSpec, prompt: Prompt) -> int:
    return 0 if prompt.ids else len(prompt_as_text(spec, prompt))


def _is_worth_caching(novelty: Novelty) -> bool:
    return novelty.shared >= min(novelty.length, _SHARED_BY_CHANCE)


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


def _on_its_routes(dialect: Dialect, request: Request) -> Dialect:
    return dialect.speaking(dialect.protocol_of(request)) if request.prompt.recorded else dialect


def _unheld_lengths(requests: list[Request], dialect: Dialect) -> list[PromptCheck]:
    unheld = [
        number
        for number, request in enumerate(requests)
        if not _on_its_routes(dialect, request).holds_length(request)
        and all(field.key != "min_tokens" for field in dialect.written_fields(request))
        # An application's own is sent as it was, like a pasted one.
        and not (request.prompt.recorded and "min_tokens" in request.prompt.settings)
    ]
    if not unheld:
        return []
    dialect = _on_its_routes(dialect, requests[unheld[0]])
    if dialect.has_ignore_eos and requests[unheld[0]].has_fixed_length:
        lack = "hold an output to a fixed length under a grammar, which decides where it ends"
    else:
        but = ", unless it equals the token limit" if dialect.has_ignore_eos else ""
        lack = f"enforce a minimum length{but}"
    which = "the outputs" if len(unheld) == len(requests) else counted(len(unheld), "output")
    message = f"{dialect.title} cannot {lack}. So {which} may be shorter than was asked."
    return [PromptCheck(kind="setting_ignored", requests=tuple(unheld), message=message)]
