"""Seeded property tests: the wire, the session file and the sampler's reference."""

import io
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from decodescope.backends.local import wire
from decodescope.sampling.reference import ranking, stage_counts
from decodescope.sampling.samplers import SamplingParams, rule_of
from decodescope.session.reader import read_session
from decodescope.session.recording import Recording
from decodescope.session.records import DTYPES
from decodescope.session.writer import SessionWriter
from decodescope.spec.run_spec import changed
from paper import paper_session

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def noise(dtype, count, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


@seeded
@given(
    st.text(), JSON, st.dictionaries(st.sampled_from(list(DTYPES)), st.integers(0, 5)), st.data()
)
def test_a_message_arrives_whole_or_not_at_all(kind, body, counts, data):
    rows = {table: noise(DTYPES[table], count, count) for table, count in counts.items()}
    wire.send(stream := io.BytesIO(), kind, body, rows)
    sent = stream.getvalue()
    found = wire.receive(io.BytesIO(sent + b"the next"))
    assert (found.kind, found.body, list(found.rows)) == (kind, body, list(rows))
    assert all(found.rows[table].tobytes() == it.tobytes() for table, it in rows.items())
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(sent[: data.draw(st.integers(0, len(sent) - 1))]))


@seeded
@given(
    st.lists(st.binary(max_size=4), min_size=1, max_size=5),
    st.lists(st.integers(1, 400), min_size=1, max_size=4),
    st.text(),
)
def test_a_session_reads_back_exactly_however_its_commits_fall(pieces, batches, prompt):
    count = sum(batches)
    whole = paper_session((pieces * count)[:count], finish=None)
    whole.steps["forward_ms"] = noise(np.dtype("<f8"), count, 1)
    tables = whole.tables | {"distributions": noise(DTYPES["distributions"], count, 2)}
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
        writer.close(replace(recording.session, outcome=whole.outcome))
        found = read_session(path)
        assert (found.info, found.outcome) == (info, whole.outcome)
        for name, rows in tables.items():
            assert (found.tables | found.wide)[name][:].tobytes() == rows.tobytes()
        assert found.distribution(count - 1).tobytes() == tables["distributions"][-1].tobytes()


@settings(seeded, max_examples=200)
@given(
    st.integers(0, 2**32),
    st.integers(2, 60),
    st.floats(0.1, 3),
    st.integers(0, 70),
    st.floats(0.01, 1),
    st.floats(0, 0.9),
)
def test_the_reference_keeps_what_transformers_keeps(seed, width, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 2, width)
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits)[None])
    for warper, value, off in (
        (transformers.TopKLogitsWarper, top_k, 0),
        (transformers.TopPLogitsWarper, top_p, 1),
        (transformers.MinPLogitsWarper, min_p, 0),
    ):
        scores = scores if value == off else warper(value)(None, scores)
    order, ranked = ranking(logits)
    counts = stage_counts(
        ranked, SamplingParams(temperature, top_k, top_p, min_p), rule_of("transformers")
    )
    assert set(order[: min(counts.values())]) == set(np.flatnonzero(scores[0].isfinite().numpy()))
