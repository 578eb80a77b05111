"""Findings about a load that the server, or our own client, could not keep up with."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.requests.queueing import client_lag_ms, lives, overload
from decodescope.formatting import format_duration, format_number
from decodescope.session.session import Session


def load_findings(session: Session) -> Iterator[Finding]:
    if lag_ms := client_lag_ms(session):
        yield Finding(
            "client_behind",
            f"The client could not keep up: a tenth of the time it was {format_duration(lag_ms)} "
            "late or more, and the latencies include that.",
            "Run decodescope on a machine with a free core, or lower the load.",
        )
    if found := overload(session):
        served = f" and {format_number(found.served_rate)} were served" if found.served_rate else ""
        yield Finding(
            "overloaded",
            f"The queue was still growing: {format_number(found.offered_rate)} requests/s were "
            f"offered{served}, and {found.backlog:,} were unfinished when the last arrived. The "
            "latencies would go on rising in a longer run.",
            "Lower the rate. `decodescope load` finds the highest one that can be kept up.",
            np.argsort(-np.nan_to_num(lives(session).arrival_ms))[: found.backlog].tolist(),
        )
