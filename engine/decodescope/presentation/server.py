"""What only a run on a server has, in words."""

import numpy as np

from decodescope.analysis.requests.latency import ended_well, is_counted
from decodescope.analysis.requests.responses import ServerSummary, summarise_server
from decodescope.analysis.tokens.distortion import known_masks
from decodescope.formatting import counted, format_number, format_percent
from decodescope.session.session import Session


def describe_server(session: Session) -> dict[str, str]:
    if not (served := summarise_server(session)):
        return {}
    facts = {
        "Prompt cache": _describe_cache(session, served),
        "Server's load": _describe_load(served),
        "Probabilities": _describe_logprobs(session),
    }
    return {name: text for name, text in facts.items() if text}


def chunk_notes(session: Session) -> list[str]:
    """Where a chunk of the stream was not one token."""
    if not (served := summarise_server(session)):
        return []
    ended = ended_well(session)
    if uncounted := int((ended & ~is_counted(session)).sum()):
        return [
            f"The server did not count the tokens of {counted(uncounted, 'request')}. A chunk may "
            "hold several, so there is no TPOT. Each bar, and each ITL, is of a chunk."
        ]
    # An end-of-sequence token comes in no chunk.
    if 0 <= served.tokens_in_chunks - served.chunks <= np.count_nonzero(ended):
        return []
    counts = f"{served.tokens_in_chunks:,} tokens came in {counted(served.chunks, 'chunk')}."
    if served.chunks > served.tokens_in_chunks:
        return [f"{counts} TPOT is by the server's count, and each bar is of a chunk."]
    return [
        f"{counts} Where a chunk held several tokens, only its own time is known. So TPOT is by "
        "the server's count, and each bar, and each ITL, is of a chunk."
    ]


def describe_known_masks(session: Session) -> dict[str, str]:
    facts = {
        "Grammar cost": (
            "not yet measured, since a server does not time it. Press Measure its overhead, "
            "or run `decodescope sweep SESSION.h5 --server URL --vary grammar=none`"
        )
    }
    if not (known := known_masks(session)):
        return facts
    if known.rejections is not None:
        facts["Rejections"] = (
            f"{known.rejections:,} of {known.draws:,} first draws broke the grammar. "
            "llama-server masks the vocabulary only for those, so they are what costs"
        )
    facts["Distortion"] = (
        f"at least {format_number(known.least_bits)} bits; the model's first choice was masked at "
        f"{known.overridden:,} or more of {known.tokens:,} tokens"
    )
    return facts


def _describe_cache(session: Session, served: ServerSummary) -> str:
    asked = "kept, as you asked" if session.info.spec.keep_cache else ""
    if served.cached_tokens is None:
        return "; ".join(filter(None, [asked, "the server does not report its hits"]))
    share = format_percent(served.cached_share)
    hits = f"{counted(served.cached_tokens, 'prompt token')} ({share}) came from it"
    return "; ".join(filter(None, [asked, hits if served.cached_tokens else "no hits"]))


def _describe_load(served: ServerSummary) -> str:
    counts = {"running": served.most_running, "waiting": served.most_waiting}
    parts = [f"{count:,.0f} {name}" for name, count in counts.items() if count is not None]
    if served.most_kv_usage is not None:
        parts.append(f"{format_percent(served.most_kv_usage)} of the KV cache in use")
    return f"at most {', '.join(parts)}, with its other clients" if parts else ""


def _describe_logprobs(session: Session) -> str:
    assert session.info.server
    if not (count := np.count_nonzero(~np.isnan(session.probes["logprob"]))):
        return ""
    return (
        f"for {count:,} of {len(session.tokens):,} tokens, from a second request that was not "
        f"timed. They are {session.info.server.logprobs}"
    )
