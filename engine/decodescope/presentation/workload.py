"""A set of requests, in words."""

import numpy as np

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    throughput,
)
from decodescope.analysis.requests.outputs import flags
from decodescope.analysis.requests.slo import REQUESTS_FOR_A_P99, LimitCheck, audits, check_slo
from decodescope.formatting import counted, format_duration, format_number, format_percent
from decodescope.session.session import Session
from decodescope.spec.groups.slo import SLO

_SURE = 0.95
# With no more than these, a 99th percentile is simply the largest value.
_FEW = 100
# Each figure's label and formula.
LATENCIES = {
    "ttft_ms": ("TTFT", "Time to first token, from the request's arrival."),
    "queue_ms": ("Queue", "The wait for a free slot in the batch, or for the current step to end."),
    "compile_ms": (
        "Compile",
        "The wait for the request's grammar to compile. Each grammar is compiled once.",
    ),
    "prefill_ms": ("Prefill", "The time to process the prompt."),
    "first_sample_ms": (
        "First sample",
        "The time to mask, sample and record the first token.",
    ),
    "tpot_ms": (
        "TPOT",
        "Time per output token: (last token's time − first token's time) ÷ (tokens − 1).",
    ),
    "gap_ms": (
        "ITL",
        "Inter-token latency: the time between two steps that gave a request tokens.",
    ),
    "total_ms": ("Total", "End-to-end latency, from the request's arrival to its last token."),
    "first_answer_ms": (
        "First answer",
        "From the request's arrival to the first token after any reasoning.",
    ),
    "server_queue_ms": ("Server's queue", "The queueing time that the server reports."),
    "server_load_ms": ("Model load", "Ollama's time to find or load the model."),
    "server_prefill_ms": (
        "Server's prefill",
        "The prompt processing time that the server reports.",
    ),
    "server_tpot_ms": ("Server's TPOT", "The decode time that the server reports ÷ (tokens − 1)."),
}


def describe_workload(session: Session, limits: SLO) -> dict[str, str]:
    reasons, rates = finish_reasons(session), throughput(session)
    counts = zip(*np.unique(reasons, return_counts=True), strict=True)
    rest = "unfinished" if session.first_token is None else "partly outside the selected range"
    ended = ", ".join(f"{count:,} {reason or rest}" for reason, count in counts)
    if left_out := int(flags(session)["no_tpot"].sum()):
        ended += f". TPOT leaves out {counted(left_out, 'request')} with fewer than two tokens"
    if failed := int(flags(session)["error"].sum()):
        ended += f". The latencies leave out the {failed:,} that failed"
    if 1 < (count := int(ended_well(session).sum())) <= _FEW:
        ended += f". With only {count} requests, their p99 is simply the slowest"
    facts = {
        "Finish reasons": ended,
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
            facts[f"{name.removesuffix('_ms').upper()} limit"] = _format_check(
                check, limits.mlperf_rule
            )
        has_probe = np.nansum(session.steps["probe_ms"]) > 0
        facts["Verdict"] = (
            f"{judgement.verdict}; goodput {format_number(judgement.goodput)} requests/s"
        )
        if has_probe:
            facts["Verdict"] += ". Profiler overhead was subtracted before the limits were checked"
    return facts


def _format_check(check: LimitCheck, must_be_sure: bool) -> str:
    text = (
        f"{check.verdict}: the p99 is {format_duration(check.p99_ms)} and the limit is "
        f"{format_duration(check.limit_ms)}. {check.over:,} of {check.judged:,} requests were over "
        "it or failed"
    )
    if check.verdict == "too few requests":
        size = f" of {check.needed:,} requests" if must_be_sure else ""
        return f"{text}. A pass needs a finished run{size}"
    if check.judged < REQUESTS_FOR_A_P99 and check.confidence < _SURE:
        few = f"{counted(check.judged, 'request')} {'is' if check.judged == 1 else 'are'}"
        return f"{text}. {few} too few to be sure of a p99. Send about {REQUESTS_FOR_A_P99}"
    sure = format_percent(min(check.confidence, 0.999))
    return f"{text}. It is {sure} sure that the true p99 is on the same side of the limit"
