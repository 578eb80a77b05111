"""A session reads back exactly, whatever it holds."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from decodescope.session.reader import read_session
from decodescope.session.recording import Recording
from decodescope.session.records import DTYPES
from decodescope.session.writer import SessionWriter
from decodescope.spec.resolving import changed
from paper import paper_session
from properties import random_rows, seeded


@seeded
@given(
    st.lists(st.binary(max_size=4), min_size=1, max_size=5),
    st.lists(st.integers(1, 400), min_size=1, max_size=4),
    st.text(),
)
def test_a_session_reads_back_exactly_however_its_commits_fall(pieces, batches, prompt):
    count = sum(batches)
    whole = paper_session((pieces * count)[:count], finish=None)
    whole.steps["forward_ms"] = random_rows(np.dtype("<f8"), count, 1)
    tables = whole.tables | {"distributions": random_rows(DTYPES["distributions"], count, 2)}
    by_token = ("steps", "tokens", "probes", "distributions")
    info = whole.info.model_copy(update={"spec": changed(whole.info.spec, {"prompt": prompt})})
    with tempfile.TemporaryDirectory() as folder:
        recording, start = Recording(info), 0
        recording.append({name: rows for name, rows in tables.items() if name not in by_token})
        writer = SessionWriter(path := Path(folder, "a.h5"), recording.session)
        for size in batches:
            recording.append({name: tables[name][start : start + size] for name in by_token})
            writer.commit(recording.session)
            start += size
        writer.close(whole.outcome)
        loaded = read_session(path)
        assert (loaded.info, loaded.outcome) == (info, whole.outcome)
        for name, rows in tables.items():
            assert (loaded.tables | loaded.wide)[name][:].tobytes() == rows.tobytes()
        assert loaded.distribution(count - 1).tobytes() == tables["distributions"][-1].tobytes()
