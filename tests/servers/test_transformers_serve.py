"""A real server of no known kind."""

import json

import pytest

import decodescope
import real_servers
from decodescope.spec.groups.model import DEFAULT_MODEL
from real_servers import ask
from served import (
    CHAT,
    GREEDY,
    QUESTION,
    SCHEMA,
    first,
)

pytestmark = [pytest.mark.servers, pytest.mark.real_model]


def test_transformers_serve_is_a_plain_server_that_ignores_a_schema(run_on):
    with real_servers.transformers_serve(DEFAULT_MODEL) as url:
        settings = {"prompt": QUESTION, "model": DEFAULT_MODEL} | GREEDY
        session = run_on(url, grammar={"format": "json", "text": json.dumps(SCHEMA)}, **settings)
        own = ask(
            f"{url}/v1/chat/completions",
            CHAT | {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 12},
        )
    data, ours = decodescope.report(session), first(session)
    assert ours["text"] == own["choices"][0]["message"]["content"]
    assert ours["output_tokens"] == own["usage"]["completion_tokens"]
    assert (data["run"]["server"]["kind"], data["findings"][0]["kind"]) == (
        "openai",
        "grammar_ignored",
    )
