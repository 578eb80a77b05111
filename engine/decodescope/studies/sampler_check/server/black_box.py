"""Checks a server's sampler as a black box.

It asks once for the likeliest first tokens, and then for that one token again and again, each time
with another seed. The counts are judged as those of any sampler are.
"""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event

import numpy as np
from numpy.typing import NDArray

from decodescope.backends.server.dialects.dialect import Dialect
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.server import TOP_LOGPROBS, Server
from decodescope.backends.server.stream import Stream
from decodescope.backends.server.streams import Streams
from decodescope.errors import DecodescopeError, StoppedError
from decodescope.formatting import format_token
from decodescope.sampling.reference import Floats
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplerRule, SamplingParams
from decodescope.session.info import Progress
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.contract import SamplerCheckResult, ServerCheck
from decodescope.studies.sampler_check.judging.judge import Judge
from decodescope.studies.sampler_check.judging.verdict import Tally, conclude
from decodescope.studies.sampler_check.server.orders import (
    Order,
    is_predictable,
    orders_from,
    settings_that_reveal_order,
    undecided_pairs,
    with_tail,
)

# A request for each draw leaves far fewer of them than a local sampler gives.
CONCLUSIVE_TVD = 0.2
_CONCURRENCY = 8
_DRAWS_AT_ONCE = 50


class _Listed:
    """The likeliest first tokens, as far as their texts tell them apart."""

    def __init__(self, stream: Stream) -> None:
        entry = next(iter(stream.logprobs.values()), None)
        known = [top for top in (entry and entry.top_logprobs) or () if top.logprob is not None]
        self.pieces: list[bytes] = []
        logprobs = []
        for rival in sorted(known, key=lambda top: -(top.logprob or 0)):
            if (piece := _as_streamed(rival.piece)) in self.pieces or (rival.logprob or 0) < -60:
                break
            self.pieces.append(piece)
            logprobs.append(rival.logprob)
        if len(logprobs) < 2:
            raise DecodescopeError(
                "The server listed too few logprobs to predict its draws from. Check that it "
                "supports top_logprobs, or give a prompt with more likely answers."
            )
        self.logprobs: Floats = np.array(logprobs, float)

    def index_of(self, stream: Stream) -> int:
        """One past the last, for a token that is not listed."""
        entry = stream.logprobs.get(0)
        piece = _as_streamed(entry.piece if entry else b"".join(stream.pieces))
        return self.pieces.index(piece) if piece in self.pieces else len(self.pieces)


def _as_streamed(piece: bytes) -> bytes:
    """A stream shows nothing of part of a character."""
    return piece.decode(errors="ignore").replace("\ufffd", "").encode()


def check_server(
    server: Server,
    check: ServerCheck,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
    announce: Callable[[str], None] = lambda sentence: None,
) -> SamplerCheckResult | None:
    """None if it was stopped too soon to be judged."""
    stop, started = stop or Event(), datetime.now(UTC)
    _refuse_further_stages(check)
    try:
        dialect, request = _connect(server, check, stop)
        listed = _ask_for_the_likeliest(server, dialect, request, check, stop)
    except StoppedError:
        return None
    rows = _settings(check, listed, dialect.order)
    draws = min(check.spec.max_draws, (check.max_requests - 2) // len(rows))
    if draws < 1:
        raise DecodescopeError(f"The check needs {len(rows) + 2} requests at least. Allow more.")
    announce(
        f"Sending {draws * len(rows):,} requests of one token to {server.url}, for "
        f"{check.spec.seconds:g} s at most."
    )
    ranked = with_tail(listed.logprobs)
    counts = np.zeros((len(rows), len(ranked)), int)
    total, halt, deadline = draws * len(rows), Event(), time.monotonic() + check.spec.seconds
    with closing(_draw_in_turns(server, dialect, request, rows, total, halt)) as updates:
        for answered in updates:
            for row, stream in answered:
                counts[row, listed.index_of(stream)] += 1
            made = int(counts.sum())
            on_update(Progress(text=f"Request {made:,} of {total:,}", fraction=made / total))
            if stop.is_set() or time.monotonic() > deadline:
                halt.set()
    if not counts.sum(1).all():
        if stop.is_set():
            return None
        raise DecodescopeError("The time ran out before every row had a draw. Allow more.")
    why_short = "it was stopped" if stop.is_set() else "the time ran out"
    verdict = _judge(check, dialect, ranked.astype(np.float32), rows, counts, draws, why_short)
    return SamplerCheckResult.model_validate(
        verdict
        | {
            "started": started,
            "source": f"the first token after `{check.prompt:.60}`",
            "server": dialect.info,
            "model": dialect.model.id,
            "requests": int(counts.sum()) + 2,
            "token_texts": list(map(format_token, listed.pieces)),
        }
    )


def _refuse_further_stages(check: ServerCheck) -> None:
    if further := [name for name in check.sampling if name not in SamplingParams._fields]:
        raise DecodescopeError(
            f"A server's draws cannot be predicted under {further[0].replace('_', '-')}, since it "
            "lists only its likeliest tokens' logprobs. Leave it out."
        )


def _connect(server: Server, check: ServerCheck, stop: Event) -> tuple[Dialect, Request]:
    """The server's dialect, and a request for the first token after the prompt."""
    spec = RunSpec(max_tokens=1, model=check.model) if check.model else RunSpec(max_tokens=1)
    dialect = server.connect(spec, stop)
    # Not every server of no known kind has a route for raw text.
    spec = with_values(spec, {"raw": dialect.kind != "openai"})
    return dialect, Request(spec, Prompt(text=check.prompt), check.spec.seed)


def _ask_for_the_likeliest(
    server: Server, dialect: Dialect, request: Request, check: ServerCheck, stop: Event
) -> _Listed:
    """Twice, since the draws will find the prompt in the cache, which moves the logits a little."""
    top_k = check.sampling.get("top_k")
    if top_k is not None and not 0 < top_k <= dialect.max_logprobs:
        raise DecodescopeError(
            f"{dialect.title} lists at most {dialect.max_logprobs} tokens, and only those can be "
            f"predicted. Give a top-k from 1 to {dialect.max_logprobs}, or none."
        )
    count = min(max(TOP_LOGPROBS, int(top_k or 0) + 1), dialect.max_logprobs)
    # At temperature 1 the logprobs are the model's own, wherever the server takes them.
    listing = replace(request, top_logprobs=count)
    updates = Streams(server.link, dialect, [listing] * 2).follow(1, stop)
    streams = [stream for update in updates for stream in update.ended]
    if stop.is_set():
        raise StoppedError
    _raise_if_failed(streams[-1])
    return _Listed(streams[-1])


def _settings(check: ServerCheck, listed: _Listed, usual: Order) -> list[SamplingParams]:
    """The user's, and those that tell the order of the stages that the user has on."""
    count, off = len(listed.pieces), SamplingParams()._asdict()
    # Where the list holds nearly all, no top-k is needed to keep the draws inside it.
    is_whole = np.exp(listed.logprobs).sum() > 1 - 1e-6
    max_top_k = 0 if is_whole else max(1, count * 3 // 4)
    if not check.sampling:
        rows = settings_that_reveal_order(listed.logprobs, set(SAMPLER_STAGES), max_top_k, usual)
        # This one shows a wrong temperature best.
        return [SamplingParams(0.6, top_k=min(6, count - 1)), *rows]
    asked = SamplingParams(**{"top_k": max_top_k} | check.sampling)
    if asked.top_k > count and not is_whole:
        raise DecodescopeError(
            f"Only {count} of the tokens after this prompt can be told apart. Give a top-k of "
            f"{count} at most, or another prompt."
        )
    if not is_predictable(listed.logprobs, asked, usual):
        raise DecodescopeError(
            "This server's top-p depends on tokens that it does not list, so its draws cannot be "
            "predicted under these settings. Give a lower temperature, or another prompt."
        )
    stages = {name for name, value in asked._asdict().items() if value != off[name]}
    others = (
        settings_that_reveal_order(listed.logprobs, stages, max_top_k, usual)
        if asked.temperature
        else []
    )
    return list(dict.fromkeys([asked, *others]))


def _draw_in_turns(
    server: Server,
    dialect: Dialect,
    request: Request,
    rows: list[SamplingParams],
    total: int,
    halt: Event,
) -> Generator[list[tuple[int, Stream]], None, None]:
    """Yields the answers with their rows. Each row has its share whenever it is halted."""
    for first in range(0, total, _DRAWS_AT_ONCE * len(rows)):
        numbers = range(first, min(total, first + _DRAWS_AT_ONCE * len(rows)))
        requests = [_draw(request, rows[number % len(rows)], number) for number in numbers]
        streams = Streams(server.link, dialect, requests)
        with closing(streams.follow(_CONCURRENCY if dialect.batches_alike else 1, halt)) as updates:
            for update in updates:
                for stream in update.ended:
                    _raise_if_failed(stream)
                yield [(numbers[stream.number] % len(rows), stream) for stream in update.ended]
        if halt.is_set():
            return


def _draw(request: Request, params: SamplingParams, number: int) -> Request:
    values = {f"sampling.{name}": value for name, value in params._asdict().items()}
    # A chat server may trim the text of an answer, but not of its logprob.
    return replace(
        request,
        spec=with_values(request.spec, values),
        seed=(request.seed or 0) + number + 1,
        top_logprobs=int(request.is_chat),
    )


def _raise_if_failed(stream: Stream) -> None:
    if stream.problem:
        raise DecodescopeError(f"A request failed, so nothing was judged. {stream.problem}")


def _judge(
    check: ServerCheck,
    dialect: Dialect,
    logits: NDArray[np.float32],
    rows: list[SamplingParams],
    counts: NDArray[np.int_],
    draws: int,
    why_short: str,
) -> dict[str, object]:
    def fits(order: Order) -> bool:
        rule = SamplerRule(order, "either")
        return not any(
            Judge(logits, params, rule, len(rows)).row("", drawn).failures
            for params, drawn in zip(rows, counts, strict=True)
        )

    fitting = list(filter(fits, orders_from(dialect.order)))
    order = check.spec.order or " ".join(fitting[0] if fitting else dialect.order)
    spec = check.spec.model_copy(
        update={"order": order, "ties": check.spec.ties or "either", "draws": draws}
    )
    # Each request is by itself, so no row can take another's settings.
    singly = [
        Tally(Case(["first token"], logits[None], [params]), drawn[None], [])
        for params, drawn in zip(rows, counts, strict=True)
    ]
    return conclude(spec, singly, why_short, CONCLUSIVE_TVD) | {
        "spec": spec,
        "rule": str(spec.rule),
        "order": fitting[0] if fitting else None,
        "undecided": undecided_pairs(fitting),
    }
