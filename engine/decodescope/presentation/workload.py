"""A set of requests, in words."""

import numpy as np

from decodescope.analysis.requests.latency import (
    finish_reasons,
    throughput,
)
from decodescope.analysis.requests.outputs import flags
from decodescope.analysis.requests.slo import LimitCheck, audits, check_slo
from decodescope.formatting import format_duration, format_number, format_percent
from decodescope.session.session import Session
from decodescope.spec.slo import SLO

# Each figure's label and formula.
LATENCIES = {
    "ttft_ms": ("TTFT", "From the request's arrival to its first token."),
    "queue_ms": ("Queue", "Waiting for a slot, or for the step under way."),
    "compile_ms": ("Compile", "Waiting for its grammar. Each grammar is compiled once."),
    "prefill_ms": ("Prefill", "Reading the prompt."),
    "first_sample_ms": (
        "First sample",
        "The mask, the sampler and the probe, for the first token.",
    ),
    "tpot_ms": ("TPOT", "(last token's time − first token's time) ÷ (tokens − 1)."),
    "gap_ms": (
        "ITL",
        "Inter-token latency: the time between two steps that gave a request tokens.",
    ),
    "total_ms": ("Total", "From the request's arrival to its last token."),
    "first_answer_ms": ("First answer", "From its arrival to the first token after any reasoning."),
    "server_queue_ms": ("Server's queue", "Its wait in the server, by the server's own clock."),
    "server_load_ms": ("Model load", "Ollama's time to find or load the model."),
    "server_prefill_ms": ("Server's prefill", "Reading the prompt, by the server's own clock."),
    "server_tpot_ms": ("Server's TPOT", "The server's own decode time ÷ (tokens − 1)."),
}


def describe_workload(session: Session, limits: SLO) -> dict[str, str]:
    reasons, rates = finish_reasons(session), throughput(session)
    counts = zip(*np.unique(reasons, return_counts=True), strict=True)
    rest = "unfinished" if session.first_token is None else "not wholly in the range"
    ended = ", ".join(f"{count:,} {reason or rest}" for reason, count in counts)
    if left_out := int(flags(session)["no_tpot"].sum()):
        ended += f". TPOT leaves out {left_out:,} with fewer than two tokens"
    facts = {
        "Ended by": ended,
        "Throughput": (
            f"{format_number(rates.requests_per_second)} requests/s, "
            f"{format_number(rates.prompt_tokens_per_second)} prompt tokens/s and "
            f"{format_number(rates.output_tokens_per_second)} output tokens/s, "
            f"over {format_duration(rates.duration_ms)}"
        ),
    }
    if audited := audits(session):
        facts["Audits"] = ", ".join(
            f"{name.replace('_', ' ').replace('eos', 'EOS')} "
            + (f"fails on {len(failing):,}" if failing else "passes")
            for name, failing in audited.items()
        )
    if judgement := check_slo(session, limits):
        for name, check in judgement.checks.items():
            facts[f"{LATENCIES[name][0]} limit"] = _format_check(check, limits.mlperf_rule)
        has_probe = np.nansum(session.steps["probe_ms"]) > 0
        facts["Verdict"] = (
            f"{judgement.verdict}; goodput {format_number(judgement.goodput)} requests/s"
            + ". The limits are held against the times less the profiler's own" * bool(has_probe)
        )
    return facts


def _format_check(check: LimitCheck, must_be_sure: bool) -> str:
    text = (
        f"{check.verdict}: p99 {format_duration(check.p99_ms)} against "
        f"{format_duration(check.limit_ms)}, "
        f"{check.over:,} of {check.judged:,} over it or failed"
    )
    if check.verdict == "too few requests":
        return f"{text}; a pass needs a finished run" + f" of {check.needed:,}" * must_be_sure
    text += f". That is {format_percent(min(check.confidence, 0.999))} sure of the true p99"
    if check.verdict == "pass" and check.judged < check.needed:
        text += f", and up to {format_percent(check.most_share_over)} of such requests may be over"
    return text
