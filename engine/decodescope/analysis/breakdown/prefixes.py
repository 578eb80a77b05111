"""Where a prompt parts from what the server had cached, and how much that lost.

A cache serves only a prompt's start. So whatever a prompt repeats of an earlier one, after the
first character that differs, is read again.
"""

import json
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.requests.changes import as_sent
from decodescope.analysis.requests.engines import engines_of_requests
from decodescope.analysis.requests.latency import (
    ended_well,
    first_chunk_ms,
    latencies,
)
from decodescope.analysis.requests.responses import responses
from decodescope.analysis.statistics import Times
from decodescope.formatting import common_prefix_length
from decodescope.session.session import Session, cached
from decodescope.spec.groups.prompts import Prompt, Turn

# So many of the latest requests are looked into, each against so many before it.
MOST_REQUESTS, _RECENT = 3000, 4
# A smaller loss could be a block of the cache that was not full, or an error of the estimate.
_LEAST_TOKENS, _LEAST_SHARE, _LARGEST_BLOCK = 64, 0.25, 128
_HEAD_CHARACTERS, _WINDOW_BYTES, _SAMPLED_FROM = 200, 32, 8000
_CHARACTERS_A_TOKEN, _LOOKS = 4, 24
# Every picture reads alike, and the others keep two equal prompts apart.
_UNSEEN = ("images", "a LoRA", "a cache salt")
_MIX = np.uint64(0x9E3779B97F4A7C15)
Blame = Literal["application", "template", "server"]


class Part(NamedTuple):
    # Such as "message 0 (system)" or "the tools".
    name: str
    text: str


class Head(NamedTuple):
    model: str
    # Empty for a prompt that cannot be compared as text.
    text: str


class CacheLoss(NamedTuple):
    request: int
    # The request whose prompt it repeats.
    earlier: int
    by: Blame
    prompt_tokens: float
    # The tokens that came from the cache, and those that could have.
    cached: float
    reusable: float

    @property
    def share_of_prefill(self) -> float:
        return (self.reusable - self.cached) / (self.prompt_tokens - self.cached)


def parts_of(prompt: Prompt) -> list[Part]:
    """In the order of most chat templates, which put the tools after the system message."""
    parts = [
        Part(f"message {place} ({turn.role})", _text_of(turn))
        for place, turn in enumerate(prompt.messages)
    ] or [Part("the prompt", (prompt.text or prompt.prefix or "") + prompt.suffix)]
    if tools := prompt.settings.get("tools"):
        has_system = bool(prompt.messages) and prompt.messages[0].role in ("system", "developer")
        parts.insert(int(has_system), Part("the tools", json.dumps(tools, ensure_ascii=False)))
    return parts


def _text_of(turn: Turn) -> str:
    calls = [call.get("function") for call in turn.tool_calls]
    return turn.content + (json.dumps(calls, ensure_ascii=False) if calls else "")


def rendered_text(session: Session, request: int) -> str:
    return session.text_in("renderings", "text", request).decode(errors="replace")


def shared_tokens(session: Session, request: int, earlier: int) -> int | None:
    """At the start of their rendered prompts. None unless the server gave the ids of both."""
    data = [
        session.prompt_ids(one).tobytes() or session.text_in("renderings", "ids", one)
        for one in (request, earlier)
    ]
    ours, theirs = (np.frombuffer(one, "<i4", min(map(len, data)) // 4) for one in data)
    return int(np.append(ours != theirs, True).argmax()) if len(ours) else None


@cached
def cache_losses(session: Session) -> list[CacheLoss]:
    return list(_losses(session)) if session.info.server and session.info.observed.text else []


def lost_to_the_cache(session: Session, prefill_ms: Times) -> Times:
    """The part of each request's prefill that read what a cache could have served."""
    lost = np.zeros(len(prefill_ms))
    for loss in cache_losses(session):
        lost[loss.request] = prefill_ms[loss.request] * loss.share_of_prefill
    return lost


def _losses(session: Session) -> Iterator[CacheLoss]:
    requests, times = session.requests, latencies(session)
    # Without the cache kept, only the turns of a conversation share it.
    may_hit = (requests["follows"] == 1) | session.info.spec.keep_cache
    lengths, hits = requests["prompt_length"], responses(session).cached_tokens
    is_long = (lengths < 0) | (lengths >= _LEAST_TOKENS)
    read_ms = times.arrival_ms + first_chunk_ms(session)
    text_of = lru_cache(2 * _RECENT)(partial(_whole_text, session))
    by_head: dict[Head, int] = {}
    recent: list[int] = []
    for request in np.flatnonzero(ended_well(session) & may_hit & is_long)[
        -MOST_REQUESTS:
    ].tolist():
        if not (head := _head(session, request)).text:
            continue
        parent = int(requests["parent"][request])
        others = [by_head.get(head, -1), *reversed(recent)] if session.info.spec.keep_cache else []
        candidates = [
            one
            for one in dict.fromkeys([parent, *others])
            if one >= 0
            and read_ms[one] <= times.arrival_ms[request]
            and _head(session, one).model == head.model
        ]
        by_head[head], recent = request, [*recent[1 - _RECENT :], request]
        if not candidates or lengths[request] - hits[request] < _LEAST_TOKENS:
            continue
        # A conversation goes on from its parent, so no other request can offer it more.
        if parent in candidates:
            candidates = [one for one in candidates if one in (parent, *others[:1])]
        key = ("overlaps", request, *candidates)
        if key not in session.lasting:
            text = text_of(request)
            session.lasting[key] = len(text), [_overlap(text, text_of(one)) for one in candidates]
        if not (loss := _loss(session, request, candidates, *session.lasting[key])):
            continue
        if (key := ("blame", request, loss.earlier, loss.by)) not in session.lasting:
            session.lasting[key] = _checked_blame(session, loss)
        if blame := session.lasting[key]:
            yield loss._replace(by=blame)


def first_change(session: Session, request: int, earlier: int) -> tuple[Part, Part] | None:
    """The earlier one's part, and what stands in its place. None if the prompt has only grown."""
    pairs = zip(*(parts_of(as_sent(session, one)) for one in (earlier, request)), strict=False)
    return next(((old, new) for old, new in pairs if old.text != new.text), None)


def _checked_blame(session: Session, loss: CacheLoss) -> Blame | None:
    """None where the request is another task, which only quotes the earlier one."""
    if loss.by == "server" or not (change := first_change(session, loss.request, loss.earlier)):
        return loss.by
    old, new = change
    if session.requests["parent"][loss.request] == loss.earlier:
        # A template may put the tools first, so that a change in them comes earlier than it seems.
        is_last = old == parts_of(as_sent(session, loss.earlier))[-1]
        return loss.by if is_last else "application"
    ends = common_prefix_length(old.text, new.text)
    ends += common_prefix_length(old.text[::-1], new.text[::-1])
    is_alike = max(ends, _overlap(new.text, old.text)[1]) > len(new.text) / 2
    return "application" if is_alike and (len(old.text) > len(new.text) / 2) else None


def _whole_text(session: Session, request: int) -> str:
    return "\n".join(part.text for part in parts_of(as_sent(session, request)))


def _head(session: Session, request: int) -> Head:
    if (key := ("head", request)) not in session.lasting:
        prompt, body = as_sent(session, request), session.body_fields(request)
        text = "\n".join(part.text for part in parts_of(prompt))
        is_unlike_its_text = any(name in _UNSEEN or f"[{name}]" in text for name in prompt.unused)
        start = "" if is_unlike_its_text else text[:_HEAD_CHARACTERS]
        # Each data-parallel engine has a cache of its own.
        engine = engines_of_requests(session)[request]
        session.lasting[key] = Head(f"{body.get('model')} {engine}", start)
    head: Head = session.lasting[key]
    return head


def _loss(
    session: Session,
    request: int,
    candidates: list[int],
    length: int,
    overlaps: list[tuple[int, float]],
) -> CacheLoss | None:
    """`overlaps` has the characters that it shares with each: at its start, and anywhere."""
    tokens, told = session.requests["prompt_length"][request], responses(session).cached_tokens
    tokens = float(tokens) if tokens >= 0 else length / _CHARACTERS_A_TOKEN
    shared, reusable = np.array(overlaps).T * tokens / max(length, 1)
    nearest, fullest = candidates[shared.argmax()], candidates[reusable.argmax()]
    # No more can be reused than the earlier request had.
    most, known = float(reusable.max()), session.requests["prompt_length"]
    most = min(most, known[fullest]) if known[fullest] >= 0 else most
    unchanged = min(float(shared.max()), most)
    predicted = _as_rendered(session, request, nearest, tokens)
    predicted = unchanged if predicted is None else predicted
    cached = predicted if np.isnan(told[request]) else float(told[request])
    slack = _LEAST_TOKENS if _caches_each_token(session) else _LARGEST_BLOCK + _LEAST_TOKENS
    if most - cached < max(slack, _LEAST_SHARE * (tokens - cached)):
        return None
    gaps: dict[tuple[Blame, int], float] = {
        ("application", fullest): most - max(unchanged, cached),
        ("template", nearest): unchanged - max(predicted, cached),
        ("server", nearest): predicted - cached,
    }
    by, earlier = max(gaps, key=gaps.__getitem__)
    return CacheLoss(request, earlier, by, tokens, cached, most)


def _caches_each_token(session: Session) -> bool:
    return session.info.stack in ("llama.cpp", "ollama")


def _as_rendered(session: Session, request: int, earlier: int, tokens: float) -> float | None:
    """The tokens that the two share at their starts, once the template has been applied."""
    if (exact := shared_tokens(session, request, earlier)) is not None:
        return exact
    if (key := ("rendered", request, earlier)) not in session.lasting:
        ours, theirs = rendered_text(session, request), rendered_text(session, earlier)
        if not (ours and theirs):
            return None
        session.lasting[key] = common_prefix_length(ours, theirs) / len(ours)
    return float(tokens * session.lasting[key])


def _overlap(text: str, earlier: str) -> tuple[int, float]:
    start = common_prefix_length(text, earlier)
    ours, theirs = (one[start:].encode(errors="replace") for one in (text, earlier))
    if min(len(ours), len(theirs)) < 2 * _WINDOW_BYTES:
        return start, start
    if not _may_share_much(ours, theirs):
        return start, start
    every = 8 if min(len(ours), len(theirs)) > _SAMPLED_FROM else 1
    (hashes, counts), (others, their_counts) = (
        np.unique(_windows(data, every), return_counts=True) for data in (ours, theirs)
    )
    _, here, there = np.intersect1d(hashes, others, assume_unique=True, return_indices=True)
    share = np.minimum(counts[here], their_counts[there]).sum() / max(counts.sum(), 1)
    return start, start + float(share) * (len(text) - start)


def _may_share_much(ours: bytes, theirs: bytes) -> bool:
    """A quick look, which spares most unrelated pairs the hashing."""
    places = range(0, len(ours) - _WINDOW_BYTES, max(len(ours) // _LOOKS, 1))
    return any(ours[at : at + _WINDOW_BYTES] in theirs for at in places)


def _windows(data: bytes, every: int) -> NDArray[np.uint64]:
    """A hash of each stretch of 32 bytes, or of the same one in `every` in any text."""
    words: NDArray[np.uint64] = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    count = len(data) - _WINDOW_BYTES + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(0, _WINDOW_BYTES, 8):
        hashes = (hashes ^ words[offset : offset + count]) * _MIX
    return hashes if every == 1 else hashes[hashes < np.uint64(2**64 // every)]
