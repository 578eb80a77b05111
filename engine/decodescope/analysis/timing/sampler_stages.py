"""The time of each of the sampler's stages, in a run that has more than the four basic ones."""

import numpy as np

from decodescope.analysis.statistics import Spread, spread
from decodescope.session.session import Session


def sampler_stage_times(session: Session) -> dict[str, Spread]:
    """For one token, over the tokens at which the stage ran. The stages come in their order."""
    rows = session.tables["sampler_stages"]
    times = {stage: rows[f"{stage}_ms"] for stage in session.info.spec.sampling.stage_order}
    ran = {stage: own[~np.isnan(own)].astype(float) for stage, own in times.items()}
    return {stage: spread(own) for stage, own in ran.items() if len(own)}
