"""Findings about a load that the server, or our own client, could not keep up with."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.queueing import client_lag_ms, lifetimes, overload
from decodescope.formatting import format_duration, format_number
from decodescope.session.session import Session


def load_findings(session: Session) -> Iterator[Finding]:
    if lag_ms := client_lag_ms(session):
        yield Finding(
            "client_behind",
            "decodescope itself could not keep up with the load: 10% of the time it was at least "
            f"{format_duration(lag_ms)} late, and the latencies include that delay.",
            "Run decodescope on a machine with a free core, or lower the load.",
        )
    if overloaded := overload(session):
        served = (
            f" and {format_number(overloaded.served_rate)} were served"
            if overloaded.served_rate
            else ""
        )
        latest_first = np.argsort(-np.nan_to_num(lifetimes(session).arrival_ms))
        yield Finding(
            "overloaded",
            "The load was too high, and the queue was still growing: "
            f"{format_number(overloaded.offered_rate)} requests/s were offered{served}, and "
            f"{overloaded.backlog:,} were unfinished when the last arrived. The latencies would "
            "go on rising in a longer run.",
            "Lower the rate. A load sweep finds the highest rate that can be sustained.",
            latest_first[: overloaded.backlog].tolist(),
        )
