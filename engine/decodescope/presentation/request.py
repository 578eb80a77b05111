"""One request in full: what was sent, what came back, and what changed since the turn before."""

import json
import shlex
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from decodescope.analysis.requests.changes import MessageChange, as_sent, changes_since
from decodescope.analysis.requests.outputs import output_bytes, request_reports
from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.analysis.requests.turns import times_since_parents, tool_calls, tools_before
from decodescope.errors import DecodescopeError
from decodescope.formatting import common_prefix_length, counted, excerpt, format_duration, listed
from decodescope.grammar.tools import tool_names
from decodescope.protocols.known import PROTOCOLS
from decodescope.protocols.protocol import as_object
from decodescope.session.session import Session
from decodescope.spec.groups.prompts import Turn
from decodescope.spec.settings import SETTINGS

_NO_TEXT = "This session holds no text."
_CONTEXT, _SHOWN_CHANGE = 40, 300
_MAX_RAW_BYTES = 20_000_000


def _section(title: str, text: str) -> str:
    return f"── {title} ──\n{text}"


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _words_of(turn: Turn) -> str:
    parts = [f"[reasoning] {turn.reasoning_content}"] if turn.reasoning_content else []
    parts += [turn.content] if turn.content else []
    for call in (call.get("function", {}) for call in turn.tool_calls):
        arguments = json.dumps(call.get("arguments"), ensure_ascii=False)
        parts.append(f"[calls {call.get('name')}] {arguments}")
    return "\n".join(parts)


def _name_of(key: str) -> str:
    return SETTINGS[key].setting.label if key in SETTINGS else key.partition(".")[0].title()


def _messages(session: Session, request: int) -> Iterator[str]:
    prompt = as_sent(session, request)
    for place, turn in enumerate(prompt.messages):
        yield _section(f"{place}. {turn.role}", _words_of(turn))
    if prompt.prefix is not None:
        yield from (_section("Prefix", prompt.prefix), _section("Suffix", prompt.suffix))
    elif not prompt.messages:
        yield _section("Prompt", prompt.excerpt)
    settings: dict[str, Any] = prompt.settings | ({"stop": prompt.stop} if prompt.stop else {})
    for tool in settings.pop("tools", ()):
        yield _section(f"Tool {tool['function']['name']}", _json(tool["function"]))
    if grammar := settings.pop("grammar.text", None):
        yield _section(f"Grammar ({settings.pop('grammar.format')})", grammar)
    lines = (f"{_name_of(key)}: {json.dumps(value)}" for key, value in settings.items())
    yield _section("Settings", "\n".join(lines) or "It leaves them all to the server.")
    if prompt.recorded and prompt.unused:
        yield f"These are only under Raw: {listed(prompt.unused)}."


def _rendered(session: Session, request: int) -> Iterator[str]:
    if session.info.observed.token_ids:
        yield session.prompt_text(request)
        return
    text = session.text_in("renderings", "text", request).decode(errors="replace")
    count = len(session.text_in("renderings", "ids", request)) // 4
    told = int(session.requests["prompt_length"][request])
    if count and told not in (count, -1):
        yield f"This has {count:,} tokens and the server counted {told:,}, so it is not exact."
    yield text or (
        "The server has not shown it. llama-server, Ollama and vLLM are asked for it once no "
        "request is under way, and Ollama only if that would load no model."
    )


def _reply(session: Session, request: int) -> Iterator[str]:
    (report,), data = request_reports(session, [request]), output_bytes(session, request)
    calls, thought = tool_calls(session, request), reasoning_lengths(session)[request]
    starts = [start for start, _ in calls]
    if thought:
        yield _section("Reasoning", data[:thought].decode(errors="replace"))
    if (answer := data[thought : min(starts, default=None)]).strip():
        yield _section("Answer", answer.decode(errors="replace"))
    for (start, name), end in zip(calls, [*starts[1:], None], strict=False):
        yield _section(f"Calls {name}", data[start:end].decode(errors="replace").removeprefix(name))
    ending = report.server_finish_reason or report.finish_reason or "It is still under way."
    yield _section("Ending", ". ".join(filter(None, [ending, report.problem])))


def _changes(session: Session, request: int) -> Iterator[str]:
    if (parent := int(session.requests["parent"][request])) < 0:
        yield "It goes on from no request of this session."
        return
    changes = changes_since(as_sent(session, parent), as_sent(session, request))
    called = f", which called {tools}" if (tools := tools_before(session, request)) else ""
    pause = format_duration(times_since_parents(session)[request])
    yield (
        f"It goes on from request {parent}{called}, after a pause of {pause}. It repeats "
        f"{counted(changes.kept, 'message')} of that one."
    )
    yield from map(_describe_change, changes.messages)
    for key, (before, after) in changes.settings.items():
        if key == "tools" and tool_names(before or ()) != tool_names(after or ()):
            before, after = (tool_names(tools or ()) for tools in (before, after))
        texts = (json.dumps(value, ensure_ascii=False) for value in (before, after))
        yield _section(f"Changed: {_name_of(key)}", _difference(*texts))


def _describe_change(change: MessageChange) -> str:
    turn = change.after or change.before
    assert turn
    title = f"{change.kind.title()}: {change.place}. {turn.role}"
    if not (change.before and change.after):
        return _section(title, excerpt(_words_of(turn), _SHOWN_CHANGE))
    before, after = _words_of(change.before), _words_of(change.after)
    if before == after:
        before, after = change.before.model_dump_json(), change.after.model_dump_json()
    return _section(title, _difference(before, after))


def _difference(before: str, after: str) -> str:
    """The stretch in which they differ, with a little of what they share around it."""
    start = common_prefix_length(before, after)
    shared_end = common_prefix_length(before[start:][::-1], after[start:][::-1])
    first, tail = max(0, start - _CONTEXT), max(0, shared_end - _CONTEXT)
    old, new = (
        ("…" if first else "")
        + excerpt(text[first : len(text) - tail], _SHOWN_CHANGE)
        + ("…" if tail else "")
        for text in (before, after)
    )
    return f"From character {start:,}:\n- {old}\n+ {new}"


def raw_reply(session: Session, request: int) -> bytes:
    with suppress(zlib.error):
        packed = session.text_in("responses", "reply", request)
        return zlib.decompressobj().decompress(packed, _MAX_RAW_BYTES)
    return b""


def _raw(session: Session, request: int) -> Iterator[str]:
    bodies = {"Request": session.body(request), "Response": raw_reply(session, request)}
    for title, data in bodies.items():
        yield _section(title, data.decode(errors="replace") or "The session does not hold it.")


class Page(NamedTuple):
    purpose: str
    write: Callable[[Session, int], Iterator[str]]


PAGES = {
    "Messages": Page("Its messages, tools and settings.", _messages),
    "Rendered": Page("Its prompt, as the server's chat template renders it.", _rendered),
    "Reply": Page("Its reasoning, its answer and its tool calls.", _reply),
    "Changes": Page("What differs from the turn before it.", _changes),
    "Raw": Page("The bodies, as they passed.", _raw),
}


def request_page(session: Session, request: int, title: str) -> str:
    if not session.info.observed.text:
        return _NO_TEXT
    return "\n\n".join(PAGES[title].write(session, request))


def find_in_requests(
    session: Session, text: str, report: Callable[[float], None] = lambda share: None
) -> list[tuple[int, str]]:
    """Each request that holds the text, with the page that shows it. ASCII matches in any case."""
    plain = text.encode(errors="replace").lower()
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="replace").lower()
    found = []
    for request, row in enumerate(session.requests if text else ()):
        report(request / len(session.requests))
        places = (
            ("Messages", escaped, partial(session.text, row["prompt"])),
            ("Messages", escaped, partial(session.text, row["settings"])),
            ("Rendered", plain, partial(session.text_in, "renderings", "text", request)),
            ("Raw", plain, partial(session.body, request)),
            ("Raw", plain, partial(raw_reply, session, request)),
        )
        for title, wanted, read in places:
            if wanted in read().lower():
                found.append((request, title))
                break
    return found


def _url_of(server_url: str, route: str) -> str:
    """A server whose routes lie in an unusual folder is shown by its route for chats."""
    if server_url.endswith("/chat/completions"):
        return server_url.removesuffix("/chat/completions") + route.removeprefix("/v1")
    return server_url + route


def as_curl(session: Session, request: int) -> str:
    """For a POSIX shell. No key is saved, so one that the server wants must be added."""
    body, server, recorded = (
        session.body(request),
        session.info.server,
        session.prompt(request).recorded,
    )
    protocol = PROTOCOLS.get(session.protocol(request))
    if not (body and server and protocol):
        raise DecodescopeError(f"The session does not hold the body of request {request}.")
    route = recorded.route if recorded else protocol.route_of(as_object(body) or {})
    headers = {"Content-Type": "application/json", **protocol.headers}
    words = ["curl", "--no-buffer", "--url", _url_of(server.url, route)]
    words += (word for pair in headers.items() for word in ("--header", ": ".join(pair)))
    # On its input, since a long body does not fit on a command line. No line of it is the marker.
    text, marker = body.decode(errors="replace"), "BODY"
    while marker in text:
        marker += "_"
    return f"{shlex.join([*words, '--data-binary', '@-'])} <<'{marker}'\n{text}\n{marker}"
