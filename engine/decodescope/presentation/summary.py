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
    "tokens": Metric("Tokens", "Tokens generated, an end-of-sequence token included."),
    "tokens_per_second": Metric(
        "Tokens/s", "Tokens after each request's first ÷ the time in which any was being decoded."
    ),
    "ttft_ms": Metric(
        "TTFT",
        "Time to first token, from the request's arrival. A token of reasoning counts. "
        "Of several requests, the median.",
    ),
    "tpot_ms": Metric(
        "TPOT",
        "Time per output token: (last token's time − first token's time) ÷ (tokens − 1). "
        "Of several requests, the median.",
    ),
    "sampling_p50_ms": Metric("Sampling p50", "The median sampling time of the decode steps."),
    "sampling_p99_ms": Metric(
        "Sampling p99",
        "Of n decode steps ordered by sampling time, the one at index floor(0.99 × n). "
        "Up to 100 steps, that is the slowest.",
    ),
    "grammar_share": Metric(
        "Grammar",
        "(Grammar mask + mask apply + grammar advance) ÷ the time of the decode steps, less "
        "our probe and the machine's stalls. Mask time that a GPU's forward pass hid is left out.",
    ),
    "probe_share": Metric(
        "Profiler",
        "The profiler's own probe and recording ÷ the time of the decode steps, less stalls. "
        "TPOT and tokens/s include it.",
    ),
    "itl_p99_ms": Metric("ITL p99", "The 99th percentile of the time between two chunks."),
    "server_prefill_ms": Metric(
        "Server's prefill",
        "The time on the prompt by the server's own clock. What TTFT has beyond it is the queue, "
        "the template and the network. Of several requests, the median.",
    ),
    "server_tpot_ms": Metric(
        "Server's TPOT",
        "Its own decode time ÷ (tokens − 1). Ollama's leaves out the sampler and the grammar. "
        "Of several requests, the median.",
    ),
    "cached_share": Metric("Cache hits", "The share of prompt tokens that came from its cache."),
}
LOCAL_METRICS = ("sampling_p50_ms", "sampling_p99_ms", "grammar_share", "probe_share")
SERVER_METRICS = ("itl_p99_ms", "server_prefill_ms", "server_tpot_ms", "cached_share")


def headline_figures(session: Session) -> dict[str, str]:
    """Each figure that the run's back end can give, with its unit, under its name in METRICS."""
    values = summarise(session)._asdict()
    if served := summarise_server(session):
        values |= served._asdict()
    shown = [name for name in METRICS if name not in (LOCAL_METRICS if served else SERVER_METRICS)]
    return {name: _format(name, values[name]) for name in shown}


def _format(name: str, value: float | None) -> str:
    if name == "tokens" and value is not None:
        return f"{value:,}"
    if name.endswith("_ms"):
        return format_duration(value)
    return format_percent(value) if name.endswith("_share") else format_number(value)
