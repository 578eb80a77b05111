"""The headline figures, with their labels and formulas."""

from typing import NamedTuple

from decodescope.analysis.summary import Summary
from decodescope.formatting import format_duration, format_number, format_percent


class Metric(NamedTuple):
    label: str
    formula: str


METRICS = {
    "tokens": Metric("Tokens", "Tokens generated, an end-of-sequence token included."),
    "tokens_per_second": Metric(
        "Tokens/s", "Tokens from decode steps ÷ the time of those steps. The prefill is left out."
    ),
    "ttft_ms": Metric(
        "TTFT",
        "Time to first token: queue + grammar compile + prefill + first sample. "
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
        "(Grammar mask + mask apply + grammar advance) ÷ the time of the decode steps. "
        "Mask time that a GPU's forward pass hid is left out.",
    ),
    "probe_share": Metric(
        "Profiler",
        "The profiler's own probe and recording ÷ the time of the decode steps. "
        "TPOT and tokens/s include it.",
    ),
}


def format_summary(summary: Summary) -> dict[str, str]:
    """Each figure with its unit, under its name in METRICS."""
    spelled = {"tokens": f"{summary.tokens:,}"}
    for name, value in summary._asdict().items():
        format_value = (
            format_duration
            if name.endswith("_ms")
            else format_percent
            if name.endswith("_share")
            else format_number
        )
        spelled.setdefault(name, format_value(value))
    return spelled
