"""Findings about the time to the first token."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.timing.stages import own_time
from decodescope.formatting import format_duration
from decodescope.session.session import Session
from decodescope.spec.groups.model import LLAMA_CPP

_SLOW_PREFILL_MS = 1000
# A shorter prompt waits for memory, as a decode step does, and bfloat16 halves what is read.
_MIN_PROMPT_TOKENS = 16


def prefill_findings(session: Session) -> Iterator[Finding]:
    info = session.info
    lacks_bfloat16 = info.hardware and info.hardware.cpu_has_bfloat16 is False
    runs_in_it = (info.model.device, info.model.dtype) == ("cpu", "bfloat16")
    if not (lacks_bfloat16 and runs_in_it) or info.runtime == LLAMA_CPP:
        return
    is_prefill = session.steps["prefill"] != 0
    times = session.steps["forward_ms"][is_prefill]
    if not len(times):
        return
    median_ms = float(np.median(times))
    prompt_tokens = float(np.median(session.tables["requests"]["prompt_length"]))
    if median_ms < _SLOW_PREFILL_MS or prompt_tokens < _MIN_PROMPT_TOKENS:
        return
    yield Finding(
        "emulated_bfloat16",
        f"The prefill takes {format_duration(median_ms)} of the TTFT, and this CPU has no "
        "bfloat16 instructions, which makes it several times slower than in float32.",
        "Try the dtype float32. It needs twice the memory, and may decode more slowly.",
        variants={"float32": {"dtype": "float32"}},
        cost=float(times.sum() / own_time(session.steps).sum()),
        cost_ms=float(times.sum()),
    )
