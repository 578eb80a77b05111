"""Findings about prompts that the server read again, though it had read them before."""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from decodescope.analysis.breakdown.breakdown import breakdown
from decodescope.analysis.breakdown.prefixes import (
    Blame,
    CacheLoss,
    cache_losses,
    first_change,
    parts_of,
    rendered_text,
)
from decodescope.analysis.breakdown.prompt_edits import can_be_edited
from decodescope.analysis.findings.demands import demand_findings
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.changes import as_sent
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.requests.responses import responses
from decodescope.formatting import (
    common_prefix_length,
    counted,
    format_duration,
    format_percent,
    listed,
    show_spaces,
)
from decodescope.session.session import Session
from decodescope.stacks.flags import flag_value

_LEAST_MS, _LEAST_SHARE = 100, 0.1
_BEFORE, _AFTER = 16, 24
_MOST_FURTHER_SLOTS = 3


def lost_cache_findings(session: Session) -> Iterator[Finding]:
    if (lost_ms := breakdown(session).parts.get("cache_miss")) is None:
        return
    # A prompt that the server has cut loses the cache by that, which has its own finding.
    cut = {
        request
        for finding in demand_findings(session)
        if finding.kind == "prompt_truncated"
        for request in finding.requests
    }
    explain = {"application": _changed, "template": _rewritten, "server": _evicted}
    for blame in get_args(Blame):
        losses = [
            one for one in cache_losses(session) if one.by == blame and one.request not in cut
        ]
        requests = [loss.request for loss in losses]
        cost_ms = float(np.nansum(lost_ms[requests]))
        waited_ms = np.nansum(
            np.fmin(latencies(session).ttft_ms, latencies(session).total_ms)[requests]
        )
        if cost_ms < max(_LEAST_MS, _LEAST_SHARE * waited_ms):
            continue
        finding = explain[blame](session, max(losses, key=lambda loss: loss.reusable - loss.cached))
        yield finding._replace(
            evidence=f"{finding.evidence} {_describe_cost(session, losses, cost_ms)}",
            requests=requests,
            cost_ms=cost_ms,
        )


def _describe_cost(session: Session, losses: list[CacheLoss], cost_ms: float) -> str:
    tokens, cached, reusable = np.sum(
        [(loss.prompt_tokens, loss.cached, loss.reusable) for loss in losses], axis=0
    )
    is_told = not np.isnan(responses(session).cached_tokens[losses[0].request])
    return (
        f"In {counted(len(losses), 'request')}, about {format_percent(reusable / tokens)} of the "
        f"prompt could have come from the cache, and {'' if is_told else 'about '}"
        f"{format_percent(cached / tokens)} {'did' if is_told else 'is predicted to have'}. "
        f"Reading those {reusable - cached:,.0f} tokens again took about "
        f"{format_duration(cost_ms)}."
    )


def _changed(session: Session, loss: CacheLoss) -> Finding:
    theirs = parts_of(as_sent(session, loss.earlier))
    old, part = first_change(session, loss.request, loss.earlier) or (theirs[0], theirs[0])
    which = f"Request {session.label(loss.request)}"
    earlier = f"request {session.label(loss.earlier)}"
    later_texts = [one.text for one in theirs[theirs.index(old) + 1 :]] if old in theirs else []
    if part.text in later_texts:
        return Finding(
            "prefix_changed",
            f"{which} drops {old.name} of {earlier}, so all that follows has moved, and the "
            "prompt cache cannot serve it.",
            "Trim the history seldom and in large steps, so that most turns only add to it.",
        )
    advice = "Keep that part constant, or move it to the end of the last message."
    if "the tools" in (part.name, old.name):
        advice = "Send the same tools in every turn, in the same order and with the same key order."
    return Finding(
        "prefix_changed",
        f"{which} first differs from {earlier} in {part.name}, {_difference(old.text, part.text)}. "
        "The prompt cache serves nothing after that.",
        advice,
        has_prompt_edit=can_be_edited(old, part),
    )


def _rewritten(session: Session, loss: CacheLoss) -> Finding:
    old, new = (rendered_text(session, one) for one in (loss.earlier, loss.request))
    return Finding(
        "template_rewrites",
        f"Request {session.label(loss.request)} begins as request {session.label(loss.earlier)} "
        f"does, but the server renders it otherwise, {_difference(old, new)}. The prompt cache "
        "serves nothing after that.",
    )


def _evicted(session: Session, loss: CacheLoss) -> Finding:
    evidence = (
        f"Request {session.label(loss.request)} begins as request {session.label(loss.earlier)} "
        "does, but the server did not take that from its cache"
    )
    body = session.body_fields(loss.request)
    salt = session.body_fields(loss.earlier).get("cache_salt")
    if body.get("cache_prompt") is False and session.info.stack == "llama.cpp":
        return Finding(
            "cache_unused",
            f"{evidence}, since the request turned it off.",
            "Leave out `cache_prompt`.",
        )
    if body.get("cache_salt") != salt:
        advice = "Send the same `cache_salt` in every turn."
        return Finding("cache_unused", f"{evidence}, since their salts differ.", advice)
    arrivals = latencies(session).arrival_ms
    between = np.flatnonzero(
        (arrivals > arrivals[loss.earlier]) & (arrivals < arrivals[loss.request])
    )
    if not len(between):
        return Finding(
            "cache_unused", f"{evidence}, though no request of this session came between."
        )
    others = listed([session.label(one) for one in between[:5].tolist()])
    finding = Finding("cache_evicted", f"{evidence}. In between came request {others}.")
    if not (server := session.info.server) or server.kind != "llama.cpp":
        return finding
    slots = (server.slots or 1) + min(len(between), _MOST_FURTHER_SLOTS)
    return finding._replace(
        advice=f"Give llama-server a slot for each conversation, with `--parallel {slots}`.",
        flags=flag_value("slots", server.kind, slots),
    )


def _difference(old: str, new: str) -> str:
    start = common_prefix_length(old, new)
    was, now = (
        show_spaces(text[max(0, start - _BEFORE) : start + _AFTER]).replace("`", "'") or " "
        for text in (old, new)
    )
    return f"at character {start:,}, where `{was}` became `{now}`"
