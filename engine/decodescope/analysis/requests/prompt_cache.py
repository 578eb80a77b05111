"""Whether a server's prompt cache held a run's prompts from before the run."""

import numpy as np

from decodescope.analysis.requests.responses import responses, summarise_server
from decodescope.session.session import Session, cached
from decodescope.spec.shared_prefixes import novelties

# Few texts have more characters to a token.
_CHARACTERS_A_TOKEN = 6
# Fewer tokens than this cost no time to speak of.
_FEW_TOKENS = 16


@cached
def cached_beforehand(session: Session) -> list[int]:
    """The requests of a run that kept the cache, whose hits its own prompts do not explain.

    Of the text that was new to the run, the server processed under half.
    """
    server, hits = session.info.server, responses(session).cached_tokens
    if not server or not _is_meant_to_start_cold(session) or not (hits > 0).any():
        return []
    if not session.fits_in_memory:
        return []
    outputs = (
        b"".join(session.pieces(session.output_ids(request))).decode(errors="ignore")
        for request in range(len(session.requests))
    )
    lengths, shared = np.array(novelties(session.whole_spec(), outputs), float).T
    prompts = session.requests["prompt_length"]
    new_tokens = (lengths - shared) * np.minimum(1 / _CHARACTERS_A_TOKEN, prompts / lengths.clip(1))
    processed = prompts - hits
    is_stale = (processed < new_tokens / 2) & (new_tokens - processed >= _FEW_TOKENS)
    return list(np.flatnonzero(is_stale).tolist())


def _is_meant_to_start_cold(session: Session) -> bool:
    """And is not known to have. An application finds the cache as it is."""
    info = session.info
    return bool(
        info.server and info.spec.keep_cache and not (info.server.starts_cold or info.recorded_at)
    )


def share_cached_unasked(session: Session) -> float | None:
    """Of the prompt tokens that were to bypass the cache, which are those of first turns."""
    if session.info.spec.keep_cache or not (served := summarise_server(session)):
        return None
    if (is_first := session.requests["follows"] == 0).all():
        return served.cached_share
    hits, prompts = responses(session).cached_tokens, session.requests["prompt_length"]
    told = is_first & ~np.isnan(hits) & (prompts > 0)
    return float(hits[told].sum() / prompts[told].sum()) if told.any() else None


def doubt_about_the_cache(session: Session) -> str | None:
    """Why its TTFT may owe something to an earlier run. It goes on from the session's name."""
    served = summarise_server(session)
    if not served or not _is_meant_to_start_cold(session):
        return None
    if served.cached_tokens is None:
        return (
            "kept the prompt cache of a server that reports no hits, so it may have held these "
            "prompts from an earlier run"
        )
    if cached_beforehand(session):
        return "found its prompts in the server's cache, from an earlier run"
    return None
