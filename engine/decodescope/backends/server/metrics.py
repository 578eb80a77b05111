"""Reads a server's Prometheus metrics."""

from collections.abc import Mapping

import numpy as np

from decodescope.sampling.params import MAX_DRAFT_LENGTH
from decodescope.session.records import Table, partial_rows

# Over a server's engines these are averaged, and the others are added up.
_AVERAGED = ("kv_usage", "acceptance_length")


def read_metrics(text: str, names: Mapping[str, str], time_ms: float) -> Table:
    """One row, or none if the text has none of the metrics that `names` gives for its columns."""
    # Slow to import, and many servers have no metrics.
    from prometheus_client.parser import text_string_to_metric_families

    columns = {name: column for column, name in names.items()}
    # vLLM's run to thousands of lines.
    lines = [line for line in text.splitlines() if line.startswith(tuple(columns))]
    values: dict[str, list[float]] = {}
    row, by_position = partial_rows("server_metrics", time_ms=time_ms), np.zeros(MAX_DRAFT_LENGTH)
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if (column := columns.get(sample.name)) == "by_position":
                    if 0 <= (position := int(sample.labels.get("position", -1))) < len(by_position):
                        by_position[position] += sample.value
                        row[column][0, position] = by_position[position]
                elif column and abs(sample.value) < 1e30:
                    values.setdefault(column, []).append(sample.value)
    except ValueError:
        return row[:0]
    for column, own in values.items():
        row[column] = np.mean(own) if column in _AVERAGED else sum(own)
    return row if values else row[:0]
