"""The headline figures of a run."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.requests.latency import (
    latencies_of_successes,
    output_total,
    streamed_lengths,
)
from decodescope.analysis.statistics import spread
from decodescope.analysis.timing.stages import busy_spans, decode_steps, share, stage_times
from decodescope.session.session import Session, cached


class Summary(NamedTuple):
    tokens: int | None
    tokens_per_second: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    sampling_p50_ms: float | None
    sampling_p99_ms: float | None
    grammar_share: float | None
    probe_share: float | None


@cached
def summarise(session: Session) -> Summary:
    steps = decode_steps(session)
    total, tokens_per_second = output_total(session), None
    starts, ends = busy_spans(steps)
    if total is not None and (busy_ms := float((ends - starts).sum())):
        from_prefills = np.count_nonzero(session.steps["prefill"][session.tokens["step"]])
        tokens_per_second = float(
            1000 * (streamed_lengths(session).sum() - from_prefills) / busy_ms
        )
    waits = latencies_of_successes(session)
    sampling = spread(stage_times(steps, "sampling"))
    return Summary(
        tokens=total,
        tokens_per_second=tokens_per_second,
        ttft_ms=spread(waits.ttft_ms).p50_ms,
        tpot_ms=spread(waits.tpot_ms).p50_ms,
        sampling_p50_ms=sampling.p50_ms,
        sampling_p99_ms=sampling.p99_ms,
        grammar_share=share(steps, "grammar"),
        probe_share=share(steps, "probe"),
    )
