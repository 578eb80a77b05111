"""What only a run on a server has, in words."""

import numpy as np

from decodescope.analysis.requests.latency import ended_well, is_counted, is_whole
from decodescope.analysis.requests.prompt_cache import doubt_about_the_cache
from decodescope.analysis.requests.responses import ServerSummary, responses, summarise_server
from decodescope.analysis.tokens.distortion import known_masks
from decodescope.formatting import counted, format_duration, format_number, format_percent
from decodescope.session.info import ServerInfo
from decodescope.session.session import Session

# A request that finds its model or its grammar ready takes less.
_LONG_START_UP_MS = 400
# What makes each server give a figure for every request.
REPORTING_FLAGS = {
    "vllm": {
        "server_prefill_ms": "--enable-per-request-metrics",
        "cached_share": "--enable-prompt-tokens-details",
    },
    "sglang": {"cached_share": "--enable-cache-report"},
}


def describe_server(session: Session) -> dict[str, str]:
    if not (served := summarise_server(session)):
        return {}
    facts = {
        "Prompt cache": _describe_cache(session, served),
        "Server load": _describe_load(served, session.info.is_inside_a_server),
        "Probabilities": _describe_logprobs(session),
    }
    return {name: text for name, text in facts.items() if text}


def server_notes(session: Session) -> list[str]:
    server, served = session.info.server, summarise_server(session)
    if not server or not served or session.info.is_inside_a_server:
        return []
    remarks = [*_start_up_notes(server), *_chunk_notes(session)]
    if whole := int((is_whole(session) & ended_well(session)).sum()):
        remarks.append(
            f"{counted(whole, 'request')} did not ask for a stream. Such a request has a total "
            "time, but no TTFT or TPOT."
        )
    if hidden := int(np.nansum(responses(session).hidden_tokens)):
        remarks.append(
            f"The server counted {counted(hidden, 'token')} of reasoning that it did not stream. "
            "TPOT is of the answer that followed it."
        )
    if (doubt := doubt_about_the_cache(session)) and served.cached_tokens is None:
        remarks.append(f"This run {doubt}.")
    if ended_well(session).any() and session.outcome.status != "running":
        remarks += _flag_notes(server, served)
    return remarks


def _start_up_notes(server: ServerInfo) -> list[str]:
    tasks = {"load the model": server.load_ms, "compile the grammar": server.compile_ms}
    return [
        f"The server took {format_duration(time_ms)} to {task} at its first use. That was done "
        "before the timed requests, and is no part of their TTFT."
        for task, time_ms in tasks.items()
        if time_ms and time_ms >= _LONG_START_UP_MS
    ]


def _flag_notes(server: ServerInfo, served: ServerSummary) -> list[str]:
    """Where a headline figure is absent, or less exact, for want of a flag."""
    flags = REPORTING_FLAGS.get(server.kind, {})
    absent = [flag for name, flag in flags.items() if getattr(served, name) is None]
    if absent:
        figures = "its own times and cache hits" if len(absent) > 1 else "all its own figures"
        return [f"To have {server.title} report {figures}, start it with `{' '.join(absent)}`."]
    if "server_prefill_ms" in served.from_metrics and "server_prefill_ms" in flags:
        return [
            "The server's prefill and TPOT are means from its /metrics. For each request's own, "
            f"start it with `{flags['server_prefill_ms']}`."
        ]
    return []


def _chunk_notes(session: Session) -> list[str]:
    """Where a chunk of the stream was not one token."""
    if not (served := summarise_server(session)):
        return []
    ended = ended_well(session)
    if uncounted := int((ended & ~is_counted(session)).sum()):
        return [
            f"The server reported no token count for {counted(uncounted, 'request')}. A streamed "
            "chunk may hold several tokens, so those have no TPOT. ITL and the plots are per chunk."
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
    if any(check.kind == "grammar_ignored" for check in session.info.checks):
        return {"Grammar cost": "none, since the server did not read the grammar"}
    facts = {
        "Grammar cost": (
            "not measured yet, since servers do not report it. To measure it, compare this run "
            "with one that has no grammar"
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
    is_asked_for = session.info.spec.keep_cache and not session.info.recorded_at
    asked = "left on" if is_asked_for else ""
    if not ended_well(session).any():
        return asked
    if served.cached_tokens is None:
        return "; ".join(filter(None, [asked, "the server does not report cache hits"]))
    share = format_percent(served.cached_share)
    hits = f"{counted(served.cached_tokens, 'prompt token')} ({share}) came from the cache"
    return "; ".join(filter(None, [asked, hits if served.cached_tokens else "no hits"]))


def _describe_load(served: ServerSummary, is_inside: bool) -> str:
    counts = {"running": served.most_running, "waiting": served.most_waiting}
    parts = [f"{count:,.0f} {name}" for name, count in counts.items() if count is not None]
    if served.most_kv_usage is not None:
        parts.append(f"{format_percent(served.most_kv_usage)} of the KV cache in use")
    others = "" if is_inside else ", counting the server's other clients too"
    return f"at most {', '.join(parts)}{others}" if parts else ""


def _describe_logprobs(session: Session) -> str:
    server, count = session.info.server, np.count_nonzero(~np.isnan(session.probes["logprob"]))
    if not server or not count or session.info.observed.whole_distributions:
        return ""
    return (
        f"known for {count:,} of {len(session.tokens):,} tokens, from a second, untimed request. "
        f"They are {server.logprobs}"
    )
