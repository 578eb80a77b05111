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
        "Server load": _describe_load(served),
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
            f"The server reported no token count for {counted(uncounted, 'request')}. A streamed "
            "chunk may hold several tokens, so there is no TPOT. ITL and the plots are per chunk."
        ]
    # An end-of-sequence token comes in no chunk.
    if 0 <= served.tokens_in_chunks - served.chunks <= np.count_nonzero(ended):
        return []
    counts = (
        f"{served.tokens_in_chunks:,} tokens were streamed in {counted(served.chunks, 'chunk')}."
    )
    if served.chunks > served.tokens_in_chunks:
        return [f"{counts} TPOT uses the server's token count, and the plots are per chunk."]
    return [
        f"{counts} Tokens in one chunk share its arrival time. TPOT uses the server's token "
        "count, while ITL and the plots are per chunk."
    ]


def describe_known_masks(session: Session) -> dict[str, str]:
    facts = {
        "Grammar cost": (
            "not measured yet, since servers do not report it. Press Measure its overhead in the "
            "Grammar tab, or run `decodescope sweep SESSION.h5 --server URL --vary grammar=none`"
        )
    }
    if not (known := known_masks(session)):
        return facts
    if known.rejections is not None:
        facts["Resampled"] = (
            f"{known.rejections:,} of {known.draws:,} sampled tokens broke the grammar. "
            "llama-server computes a full mask only for those, so they account for the grammar's "
            "cost"
        )
    facts["Distortion"] = (
        f"at least {format_number(known.least_bits)} bits. The grammar blocked the model's top "
        f"token at {known.overridden:,} or more of {known.tokens:,} tokens"
    )
    return facts


def _describe_cache(session: Session, served: ServerSummary) -> str:
    asked = "left on, as you asked" if session.info.spec.keep_cache else ""
    if served.cached_tokens is None:
        return "; ".join(filter(None, [asked, "the server does not report cache hits"]))
    share = format_percent(served.cached_share)
    hits = f"{counted(served.cached_tokens, 'prompt token')} ({share}) came from the cache"
    return "; ".join(filter(None, [asked, hits if served.cached_tokens else "no hits"]))


def _describe_load(served: ServerSummary) -> str:
    counts = {"running": served.most_running, "waiting": served.most_waiting}
    parts = [f"{count:,.0f} {name}" for name, count in counts.items() if count is not None]
    if served.most_kv_usage is not None:
        parts.append(f"{format_percent(served.most_kv_usage)} of the KV cache in use")
    return f"at most {', '.join(parts)}, counting the server's other clients too" if parts else ""


def _describe_logprobs(session: Session) -> str:
    assert session.info.server
    if not (count := np.count_nonzero(~np.isnan(session.probes["logprob"]))):
        return ""
    return (
        f"known for {count:,} of {len(session.tokens):,} tokens, from a second, untimed request. "
        f"They are {session.info.server.logprobs}"
    )
