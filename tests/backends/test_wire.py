"""The messages between the client and the engine process."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodescope.backends.local import wire
from decodescope.session.records import DTYPES
from properties import random_rows, seeded

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@seeded
@given(
    st.text(), JSON, st.dictionaries(st.sampled_from(list(DTYPES)), st.integers(0, 5)), st.data()
)
def test_a_message_arrives_whole_or_not_at_all(kind, body, counts, data):
    rows = {table: random_rows(DTYPES[table], count, count) for table, count in counts.items()}
    wire.send(stream := io.BytesIO(), kind, body, rows)
    sent = stream.getvalue()
    received = wire.receive(io.BytesIO(sent + b"the next"))
    assert (received.kind, received.body, list(received.rows)) == (kind, body, list(rows))
    assert all(
        received.rows[table].tobytes() == sent_rows.tobytes() for table, sent_rows in rows.items()
    )
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(sent[: data.draw(st.integers(0, len(sent) - 1))]))
