"""Turns requests into rows. A run's spec is only one way to come by them."""

from typing import Any

import numpy as np
from pydantic_core import to_json

from decodescope.session.info import RunInfo
from decodescope.session.records import Rows, Table
from decodescope.session.texts import TextWriter
from decodescope.spec.arrivals import arrival_times
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.settings import with_values


def prompt_columns(prompt: Prompt, texts: TextWriter) -> dict[str, int]:
    """Those of the table of requests. The name and the settings can be read without the rest."""
    apart: dict[str, Any] = {"name": True, "settings": True, "recorded": {"body", "model"}}
    content = prompt.model_dump_json(exclude=apart, exclude_defaults=True)
    return {
        "name": texts.add(prompt.name.encode()),
        "prompt": texts.add(content.encode()),
        "settings": texts.add(to_json(prompt.settings) if prompt.settings else b""),
    }


def with_records(info: RunInfo, requests: Table, texts: TextWriter) -> tuple[RunInfo, Rows]:
    """Moves a set's prompts out of the spec, into the rows of its requests."""
    spec, requests = info.spec, requests.copy()
    if spec.prompts:
        columns = [prompt_columns(prompt, texts) for prompt in spec.prompts]
        for name in columns[0]:
            requests[name] = [values[name] for values in columns]
        requests["follows"] = [prompt.follows for prompt in spec.prompts]
        back = np.array([prompt.turns_back for prompt in spec.prompts])
        requests["parent"] = np.where(back, np.arange(len(requests)) - back, -1).clip(-1)
    if spec.is_open_loop:
        requests["due_ms"] = arrival_times(spec)
    bare = info.model_copy(update={"spec": with_values(spec, {"prompts": ()})})
    return bare, {"requests": requests} | texts.new_rows()
