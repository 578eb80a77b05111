"""The figures of sides that got the same traffic, beside their ratios."""

import numpy as np

from decodescope.analysis.breakdown.breakdown import totals
from decodescope.analysis.requests.latency import (
    ended_well,
    latencies_of_successes,
    throughput,
)
from decodescope.analysis.requests.outputs import output_bytes
from decodescope.analysis.requests.responses import summarise_server
from decodescope.analysis.requests.slo import check_slo
from decodescope.session.session import Session
from decodescope.studies.experiment.result import Traffic


class TrafficLog:
    """One side's repeats."""

    def __init__(self) -> None:
        self._runs: list[Traffic] = []
        self._answers: set[int] = set()

    def note_answers(self, run: Session) -> None:
        self._answers.add(hash(tuple(output_bytes(run, one) for one in range(len(run.requests)))))

    def add(self, run: Session) -> float:
        """Returns the mean time of a request that succeeded."""
        judged, served = check_slo(run, run.info.spec.limits), summarise_server(run)
        total_ms = float(np.nansum(latencies_of_successes(run).total_ms))
        self._runs.append(
            Traffic(
                requests=len(run.requests),
                cached_share=served.cached_share if served else None,
                goodput=judged.goodput if judged else throughput(run).requests_per_second,
                total_ms=total_ms,
                breakdown_ms={cause: total.ms for cause, total in totals(run).items()},
                answers_vary=False,
            )
        )
        return total_ms / max(1, int(ended_well(run).sum()))

    def mean(self, repeats: int) -> Traffic:
        runs = self._runs[:repeats]
        figures = {
            name: float(np.mean(known)) if (known := _known(runs, name)) else None
            for name in ("requests", "cached_share", "goodput", "total_ms")
        }
        parts = {
            cause: float(np.mean([run.breakdown_ms.get(cause, 0) for run in runs]))
            for cause in {cause: None for run in runs for cause in run.breakdown_ms}
        }
        varies = len(self._answers) > 1
        return Traffic.model_validate(figures | {"breakdown_ms": parts, "answers_vary": varies})


def _known(runs: list[Traffic], name: str) -> list[float]:
    return [value for run in runs if (value := getattr(run, name)) is not None]
