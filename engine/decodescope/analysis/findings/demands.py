"""Holds what a server made of each request to what the request asked for."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from decodescope.analysis.breakdown.prefixes import MOST_REQUESTS, parts_of, rendered_text
from decodescope.analysis.findings.fields import field_findings
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.texts import about
from decodescope.analysis.requests.changes import as_sent
from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    is_counted,
    output_lengths,
)
from decodescope.analysis.requests.outputs import output_bytes
from decodescope.analysis.requests.responses import reasoning_lengths
from decodescope.analysis.requests.turns import tool_calls
from decodescope.formatting import counted, listed, show_spaces
from decodescope.grammar.tools import AUTO, tool_names
from decodescope.session.session import Session, cached
from decodescope.spec.groups.prompts import Prompt

# A message is looked for by its first plain words, since a template may escape the rest.
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ,.]{15,79}")
_CALL_AS_TEXT = re.compile(
    r"(<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)(?=\s*(?:[{\[]|<function=))|<function=\w+>"
)
_TURN_MARK = re.compile(r"(eot_id|im_end|im_start|end_of_turn|start_of_turn|header_id)\|?>")
_CHARACTERS_A_TOKEN = 4
# Ollama keeps a few tokens of the context free.
_SPARE_TOKENS = 8
_CHECKED_TURNS = 50
# After these, an output that does not end needs no other explanation.
SPOIL_THE_PROMPT = (
    "no_chat_template",
    "prompt_truncated",
    "wrong_chat_template",
    "turn_mark_as_text",
    "harmful_setting",
)


@cached
def demand_findings(session: Session) -> list[Finding]:
    info = session.info
    if not info.server or not info.observed.text or not session.tables["sends"]["body"].any():
        return []
    ended = np.flatnonzero(ended_well(session))[-MOST_REQUESTS:].tolist()
    rendered = set(session.tables["renderings"]["request"].tolist())
    by_kind: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
    for request in ended:
        if (key := ("demands", request, request in rendered)) not in session.lasting:
            session.lasting[key] = list(_unmet(session, request, request in rendered))
        for finding in session.lasting[key]:
            by_kind[finding.kind].append((request, finding))
    return [
        about(session, found[-1][1], [request for request, _ in reversed(found)], [])
        for found in by_kind.values()
    ]


def _unmet(session: Session, request: int, is_rendered: bool) -> Iterator[Finding]:
    assert session.info.server
    if session.info.server.has_chat_template is False and _is_a_chat(session, request):
        yield Finding(
            "no_chat_template",
            "The model has no chat template: Ollama's is `{{ .Prompt }}`. So the model gets bare "
            "text with no roles, and is not told to answer and then stop.",
            "Put the model's own `TEMPLATE` in its Modelfile, and create it again.",
        )
    elif is_rendered:
        yield from _left_out(session, request, as_sent(session, request))
    if _is_recorded(session):
        yield from field_findings(session, request)
    yield from _of_the_output(session, request)


def _is_a_chat(session: Session, request: int) -> bool:
    """Of the session's own model, whose template is the one that is known."""
    body = session.body_fields(request)
    model = str(body.get("model")).removesuffix(":latest")
    is_its_own = model == session.info.spec.model.removesuffix(":latest")
    return is_its_own and bool(body.get("messages") or body.get("input"))


def _left_out(session: Session, request: int, prompt: Prompt) -> Iterator[Finding]:
    rows, text = session.tables["renderings"], rendered_text(session, request)
    row = rows[rows["request"] == request][0]
    context = int(row["context_length"])
    if mark := row["foreign_mark"].decode(errors="replace"):
        yield Finding(
            "wrong_chat_template",
            f"The server's chat template ends a turn with `{mark}`, which is no token of this "
            "model's. So the template was written for another model.",
            "Use the model's own template.",
        )
    tokens = int(session.requests["prompt_length"][request])
    missing = [
        place
        for place, turn in enumerate(prompt.messages[:_CHECKED_TURNS])
        # A template may well drop an answer's reasoning.
        if turn.role != "assistant" and _is_missing(turn.content, text)
    ]
    first_turn = next((n for n, turn in enumerate(prompt.messages) if turn.role == "user"), None)
    is_full = 0 < context <= tokens + _SPARE_TOKENS
    is_own_route = session.protocol(request) == "ollama"
    if context > 0 and (is_full or first_turn in missing):
        sent = sum(len(part.text) for part in parts_of(prompt))
        yield _truncated(sent, len(text), tokens, context, is_full, is_own_route)
        return
    if 0 < context < (needed := tokens + int(output_lengths(session)[request])) and tokens > 0:
        yield Finding(
            "context_overflow",
            f"The prompt and the output took {needed:,} tokens, and Ollama's context has "
            f"{context:,}. It went on by forgetting the start, and did not say so.",
            _more_context(needed, is_own_route),
        )
    lost = [f"message {place} ({prompt.messages[place].role})" for place in missing]
    names = tool_names(prompt.settings.get("tools", ()))
    if prompt.settings.get("tool_choice") != "none" and names and not any(n in text for n in names):
        lost.append("the tools")
    if text and lost:
        evidence = f"The server's chat template left {listed(lost)} out of the prompt."
        yield Finding("dropped_text", evidence)


def _is_missing(content: str, rendered: str) -> bool:
    words = _PLAIN_WORDS.search(content)
    return bool(words and words[0].strip() not in rendered)


def _truncated(
    sent: int, kept: int, tokens: int, context: int, is_full: bool, is_own_route: bool
) -> Finding:
    """`sent` and `kept` are characters. Ollama has no route that counts a text's tokens."""
    # Where it cut within a message, it rendered more than it read.
    each = kept / tokens if tokens > 0 and not is_full else _CHARACTERS_A_TOKEN
    whole = int(round(max(sent / each, context * 1.05), -1))
    read = f"{tokens:,}" if tokens > 0 else f"at most {context:,}"
    return Finding(
        "prompt_truncated",
        f"Ollama cut the prompt from about {whole:,} tokens to {read}, to fit its context of "
        f"{context:,}, and did not say so. The model never saw the earlier part.",
        _more_context(whole, is_own_route),
    )


def _more_context(tokens: int, is_own_route: bool) -> str:
    enough = 2 ** (3 * tokens // 2).bit_length()
    if is_own_route:
        return f"Send `options.num_ctx: {enough}`."
    return (
        f"Give the model a larger context, with `PARAMETER num_ctx {enough}` in its Modelfile. "
        "The /v1 routes have no field for it."
    )


@cached
def _is_recorded(session: Session) -> bool:
    """Whether an application wrote its requests, be they overheard or sent again."""
    return bool(session.prompt(0).recorded)


def _of_the_output(session: Session, request: int) -> Iterator[Finding]:
    spec, own = session.spec_of(request), session.settings_of(request)
    is_foreign = _is_recorded(session)
    if not is_foreign and not spec.tools:
        # We send only what the server is known to read.
        return
    data = output_bytes(session, request)[reasoning_lengths(session)[request] :]
    text, has_ended = data.decode(errors="replace"), finish_reasons(session)[request] != "length"
    if spec.tools and spec.tool_choice != "none" and not tool_calls(session, request) and has_ended:
        if mark := _CALL_AS_TEXT.search(text):
            evidence = f"The model wrote `{mark[0]}`, and the server passed it on as text."
            yield Finding("tool_call_as_text", evidence)
        elif spec.tool_choice not in ("", AUTO):
            choice = spec.tool_choice
            evidence = f"The tool choice was `{choice}`, and the server answered with no call."
            yield Finding("tool_not_called", evidence)
    if not is_foreign:
        return
    if (mark := _TURN_MARK.search(text)) and mark[1].encode() not in session.body(request):
        yield Finding(
            "turn_mark_as_text",
            f"The model wrote `{mark[0]}`, a chat template's mark, as text. So the server's "
            "template is not the model's own, or the server does not stop at that mark.",
        )
    limit, count = own.get("max_tokens"), int(output_lengths(session)[request])
    # Some servers count an end-of-sequence token on top.
    if limit and is_counted(session)[request] and count > limit + 1:
        is_ollama = session.info.stack == "ollama"
        yield Finding(
            "limit_ignored",
            f"The request's limit was {counted(limit, 'token')}, and the server wrote {count:,}.",
            "Send `options.num_predict`, or on Ollama's /v1 routes `max_tokens`." * is_ollama,
        )
    stops = () if tool_calls(session, request) else session.prompt(request).stop
    if stop := next((stop for stop in stops if stop in text[:-1].removesuffix(stop[:-1])), None):
        evidence = f"The output goes on past the request's stop string `{show_spaces(stop)}`."
        yield Finding("stop_ignored", evidence)
