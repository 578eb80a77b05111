"""The headline figures, with their labels and formulas."""

from typing import NamedTuple

from decodescope.analysis.requests.responses import summarise_server
from decodescope.analysis.summary import summarise
from decodescope.formatting import format_duration, format_number, format_percent
from decodescope.session.session import Session


class Metric(NamedTuple):
    label: str
    formula: str


METRICS = {
    "tokens": Metric("Tokens", "The number of tokens generated, including EOS."),
    "tokens_per_second": Metric(
        "Tokens/s",
        "Decode speed: the tokens after each request's first ÷ the time in which any request was "
        "being decoded. Steps that also read a prompt are left out of both.",
    ),
    "ttft_ms": Metric(
        "TTFT",
        "Time to first token, from the request's arrival. A reasoning token counts as the first. "
        "With several requests, this is the median.",
    ),
    "tpot_ms": Metric(
        "TPOT",
        "Time per output token: (last token's time − first token's time) ÷ (tokens − 1). With "
        "several requests, this is the median.",
    ),
    "sampling_p50_ms": Metric("Sampling p50", "The median sampling time of the decode steps."),
    "sampling_p99_ms": Metric(
        "Sampling p99",
        "The 99th percentile of the decode steps' sampling time. With 100 steps or fewer, that is "
        "the slowest step.",
    ),
    "grammar_share": Metric(
        "Grammar share",
        "The grammar's share of the decode time: computing the mask, applying it and advancing "
        "the grammar. Profiler overhead, stalls, and mask time that overlapped with a GPU's "
        "forward pass are left out.",
    ),
    "probe_share": Metric(
        "Profiler share",
        "The share of the decode time, without stalls, that the profiler spent on its own "
        "measurements. TPOT and tokens/s include it.",
    ),
    "itl_p99_ms": Metric(
        "ITL p99",
        "Inter-token latency: the 99th percentile of the time between two streamed chunks.",
    ),
    "server_prefill_ms": Metric(
        "Server's prefill",
        "The prompt processing time that the server reports. The rest of TTFT is queueing, "
        "templating and the network. With several requests, this is the median.",
    ),
    "server_tpot_ms": Metric(
        "Server's TPOT",
        "The decode time that the server reports ÷ (tokens − 1). Ollama's figure leaves out the "
        "sampler and the grammar. With several requests, this is the median.",
    ),
    "cached_share": Metric(
        "Cache hits", "The share of prompt tokens that came from the server's prompt cache."
    ),
}
LOCAL_METRICS = ("sampling_p50_ms", "sampling_p99_ms", "grammar_share", "probe_share")


def headline_figures(session: Session) -> dict[str, str]:
    """Each figure that was observed, with its unit, under its name in METRICS."""
    values = summarise(session)._asdict()
    if served := summarise_server(session):
        values |= served._asdict()
    unseen = () if session.info.observed.stage_times else LOCAL_METRICS
    shown = [name for name in METRICS if values.get(name) is not None and name not in unseen]
    return {name: _format(name, values[name]) for name in shown}


def _format(name: str, value: float) -> str:
    if name == "tokens":
        return f"{value:,}"
    if name.endswith("_ms"):
        return format_duration(value)
    return format_percent(value) if name.endswith("_share") else format_number(value)
