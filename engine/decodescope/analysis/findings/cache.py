"""Findings about a TTFT that is not that of a new prompt on a server that is ready."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.latency import latencies_of_successes
from decodescope.analysis.requests.prompt_cache import cached_beforehand, share_cached_unasked
from decodescope.analysis.requests.responses import responses, summarise_server
from decodescope.formatting import counted, format_duration, format_percent
from decodescope.session.session import Session
from decodescope.spec.shared_prefixes import prompt_as_text

_MANY_HITS = 0.1
_SLOWER, _SLOWER_MS = 4, 250


def cache_findings(session: Session) -> Iterator[Finding]:
    if not (served := summarise_server(session)):
        return
    if stale := cached_beforehand(session):
        yield Finding(
            "warm_cache",
            f"The server's cache held the prompts of {counted(len(stale), 'request')} from before "
            "this run, so their TTFT is lower than new traffic's, and cannot be compared.",
            "Restart the server, and run again.",
            stale,
        )
    if session.info.spec.keep_cache:
        return
    is_first = session.requests["follows"] == 0
    if (share := share_cached_unasked(session) or 0) > _MANY_HITS:
        yield Finding(
            "cache_hits",
            f"The server took {format_percent(share)} of the prompt tokens from its "
            "cache, so TTFT is lower than it would be for new prompts.",
            "To time uncached prompts, start the server with prefix caching off.",
            np.flatnonzero(is_first & (responses(session).cached_tokens > 0)).tolist(),
        )
    else:
        yield from _slow_first_request(session, reports_hits=served.cached_tokens is not None)


def _slow_first_request(session: Session, reports_hits: bool) -> Iterator[Finding]:
    """Only one at a time, since requests that overlap wait for each other."""
    spec, firsts = session.info.spec, np.flatnonzero(session.requests["follows"] == 0)
    ttfts = latencies_of_successes(session).ttft_ms[firsts]
    later = ttfts[1:][~np.isnan(ttfts[1:])]
    if spec.concurrency != 1 or not len(later):
        return
    if not (first := ttfts[0]) > max(_SLOWER * later.max(), later.max() + _SLOWER_MS):
        return
    lengths = [len(prompt_as_text(spec, session.prompt(request))) for request in firsts.tolist()]
    if lengths[0] > 2 * max(lengths[1:]):
        return
    cause = "The server did some work only once, such as loading the model."
    if not reports_hits:
        cause = "Either the server had to load the model, or the others were in its prompt cache."
    yield Finding(
        "slow_first_request",
        f"The first request's TTFT was {format_duration(first)}, and no other was over "
        f"{format_duration(later.max())}. {cause}",
        requests=[0],
    )
