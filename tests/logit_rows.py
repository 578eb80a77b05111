"""Rows of logits and sampler settings, as hypothesis draws them."""

import numpy as np
from hypothesis import strategies as st

from decodescope.sampling.samplers import SamplingParams

PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1, 1e-30, 100]) | st.floats(0.1, 3),
    top_k=st.sampled_from([0, 1, 2**30]) | st.integers(1, 900),
    top_p=st.sampled_from([1, 1e-9]) | st.floats(0.05, 0.999),
    min_p=st.sampled_from([0, 1]) | st.floats(1e-6, 0.9),
)


@st.composite
def rows(draw, widths=(1, 7, 64, 65, 1000, 5003)):
    """Logits with ties and holes, and a mask that allows at least one of the rest."""
    random = np.random.default_rng(draw(st.integers(0, 10_000)))
    width = draw(st.sampled_from(widths))
    logits = draw(st.sampled_from([0, 0.1, 3, 60])) * random.standard_normal(width)
    logits = (logits.round() if draw(st.booleans()) else logits) + draw(
        st.sampled_from([0, -300, 40])
    )
    logits[1:][random.random(width - 1) < draw(st.sampled_from([0, 0.3, 1]))] = -np.inf
    allowed = random.random(width) < draw(st.sampled_from([0, 0.02, 0.7, 1]))
    allowed[0] = True
    order = random.permutation(width)
    return logits[order].astype(np.float32), allowed[order]
