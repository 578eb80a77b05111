"""What a search for the best configuration finds."""

from datetime import datetime

from decodescope.session.info import FrozenModel
from decodescope.spec.groups.slo import SLO
from decodescope.studies.load_sweep.result import LoadPoint, LoadResult


class Candidate(FrozenModel):
    name: str
    # To be read. It is never run from here.
    command: str
    # From the quick look at fixed concurrencies: the highest throughput that met the limits, and
    # the highest that it may have.
    quick_rps: float | None = None
    quick_most_rps: float | None = None
    is_tried: bool = False
    # A finalist's whole sweep, and the rate that it carried in that.
    sweep: LoadResult | None = None
    rate: float | None = None
    failure: str | None = None


class BestConfiguration(FrozenModel):
    started: datetime
    limits: SLO
    # In the order in which the user gave them.
    candidates: list[Candidate]
    winner: str | None
    # The winner's loads after a fresh start, and the rate that held there.
    confirmation: list[LoadPoint]
    confirmed_rps: float | None
    seconds: float
    is_finished: bool
    notes: list[str]
