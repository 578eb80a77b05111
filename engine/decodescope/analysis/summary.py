"""The headline figures of a run."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.latency import latencies
from decodescope.analysis.stages import decode_steps, share, spread, stage_times
from decodescope.session.memory import Session, once
from decodescope.text import duration, figure, percent


class Summary(NamedTuple):
    tokens: int
    tokens_per_second: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    sampling_p50_ms: float | None
    sampling_p99_ms: float | None
    grammar_share: float | None
    probe_share: float | None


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


@once
def summarise(session: Session) -> Summary:
    steps = decode_steps(session)
    decoded = np.count_nonzero(session.steps["prefill"][session.tokens["step"]] == 0)
    waits = latencies(session)
    sampling = spread(stage_times(steps, "sampling"))
    return Summary(
        tokens=len(session.tokens),
        tokens_per_second=float(1000 * decoded / steps["total_ms"].sum()) if len(steps) else None,
        ttft_ms=spread(waits.ttft_ms).p50_ms,
        tpot_ms=spread(waits.tpot_ms).p50_ms,
        sampling_p50_ms=sampling.p50_ms,
        sampling_p99_ms=sampling.p99_ms,
        grammar_share=share(steps, "grammar"),
        probe_share=share(steps, "probe"),
    )


def spell_summary(summary: Summary) -> dict[str, str]:
    """Each figure with its unit, under its name in METRICS."""
    spelled = {"tokens": f"{summary.tokens:,}"}
    for name, value in summary._asdict().items():
        spell = duration if name.endswith("_ms") else percent if name.endswith("_share") else figure
        spelled.setdefault(name, spell(value))
    return spelled
