"""What a check of a flashinfer-bench solution finds beyond its rows, and the words for it."""

from collections import Counter
from typing import Any

from pydantic import Field

from decodescope.formatting import ABSENT, format_number
from decodescope.session.info import FrozenModel

WORKLOAD_COLUMNS = ["Workload", "Batch", "Vocabulary", "Verdict", "Latency (ms)"]


class WorkloadResult(FrozenModel):
    name: str
    batch_size: int
    vocab_size: int
    verdict: str
    # The median of so many calls. None where it failed, or ran in Triton's interpreter.
    latency_ms: float | None = None
    timed_calls: int = 0

    def cells(self) -> list[str]:
        latency = ABSENT if self.latency_ms is None else format_number(self.latency_ms)
        return [self.name, f"{self.batch_size:,}", f"{self.vocab_size:,}", self.verdict, latency]


class SolutionResult(FrozenModel):
    name: str
    definition: str
    language: str
    interpreted: bool
    workloads: list[WorkloadResult]
    # In flashinfer-bench's format, one for each workload of a file.
    traces: list[dict[str, Any]] = Field(default_factory=list)

    def facts(self) -> dict[str, str]:
        verdicts = Counter(workload.verdict for workload in self.workloads)
        return {
            "Solution": f"{self.name} ({self.language}), for {self.definition}",
            "Workloads": ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items()),
            "Latency": self._describe_latency(),
        }

    def _describe_latency(self) -> str:
        if self.interpreted:
            return "not measured, since it ran in Triton's interpreter"
        timed = sorted(
            (workload.latency_ms, workload.batch_size)
            for workload in self.workloads
            if workload.latency_ms is not None
        )
        ends = dict.fromkeys(timed[:1] + timed[-1:])
        phrases = (f"{format_number(ms)} ms for a batch of {batch:,}" for ms, batch in ends)
        return " to ".join(phrases) or "not measured"
