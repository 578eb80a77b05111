"""Which data-parallel engine did what. Other sessions have one engine, which is 0."""

import numpy as np
from numpy.typing import NDArray

from decodescope.session.session import Session, cached


@cached
def engines_of_steps(session: Session) -> NDArray[np.int32]:
    engines, rows = np.zeros(len(session.steps), np.int32), session.tables["schedules"]
    engines[rows["step"]] = rows["engine"]
    return engines


@cached
def engines_of_requests(session: Session) -> NDArray[np.intp]:
    engines, starts = np.zeros(len(session.requests), np.intp), session.tables["starts"]
    engines[starts["request"]] = engines_of_steps(session)[starts["step"]]
    return engines
