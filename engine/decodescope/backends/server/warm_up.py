"""Has a server do its work of a first time before the clock starts, and times that apart."""

import secrets
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from threading import Event

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.link.link import Link
from decodescope.backends.server.streams import Streams
from decodescope.errors import StoppedError
from decodescope.session.info import Progress
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.settings import with_values

_MOST_GRAMMARS = 16


def compile_grammars(
    link: Link, dialect: Dialect, requests: list[Request], compiled: set[object], stop: Event
) -> Generator[Progress, None, float | None]:
    """Returns how much longer their first use took than their second.

    `compiled` has the grammars that this server has seen, and gets these.
    """
    due = {key: one for key, one in _lasting(dialect, requests).items() if key not in compiled}
    if not due:
        return None
    yield Progress(text="Having the server compile the grammar, before the timed requests")
    twice = [_briefly(request) for request in due.values() for _ in range(2)]
    updates = Streams(link, dialect, twice).follow(1, stop)
    streams = [stream for update in updates for stream in update.ended]
    if stop.is_set():
        raise StoppedError
    # The timed request will fail in the same way, and be reported.
    if any(stream.problem for stream in streams):
        return None
    compiled.update(due)
    times = [stream.ended_ms - stream.sent_ms for stream in streams]
    return max(0, sum(times[::2]) - sum(times[1::2]))


def count_left_to_compile(dialect: Dialect, requests: list[Request]) -> int:
    """The requests whose TTFT includes their grammar's first use."""
    if not dialect.keeps_compiled_grammars:
        return 0
    return len(set(map(_grammar_of, requests)) - {None, *_lasting(dialect, requests)})


def _lasting(dialect: Dialect, requests: list[Request]) -> dict[object, Request]:
    """A request for each grammar that is the run's, or is used again.

    One that a single prompt brings is compiled in real traffic too, so it stays in that TTFT.
    """
    if not dialect.keeps_compiled_grammars:
        return {}
    grammars = list(map(_grammar_of, requests))
    users = dict(zip(grammars, requests, strict=True))
    counts = Counter(filter(None, grammars))
    return {
        grammar: users[grammar]
        for grammar, count in counts.most_common(_MOST_GRAMMARS)
        if count > 1 or len(counts) == 1
    }


def _grammar_of(request: Request) -> object:
    spec = request.spec
    if request.prompt.recorded:
        return None
    if spec.grammar:
        return spec.grammar.text
    return (spec.tool_choice, str(spec.tools)) if spec.tool_choice and spec.tools else None


def _briefly(request: Request) -> Request:
    prompt = Prompt(text="Hi", templated=not request.is_chat)
    spec = with_values(request.spec, {"max_tokens": 1, "min_tokens": 0, "system": ""})
    return replace(request, spec=spec, prompt=prompt, salt=secrets.token_hex(16), unique_prefix="")
