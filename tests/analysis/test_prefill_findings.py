from dataclasses import replace

import pytest

from decodescope.analysis.findings import findings
from paper import EOS, paper_session


def run_of(prefill_ms=3000, prompt_tokens=200, cpu_has_bfloat16=False, runtime="eager", **model):
    times = [prefill_ms, prefill_ms + 50, prefill_ms + 100]
    session = paper_session([b"a", b"b", EOS], times, forward_ms=[prefill_ms, 50, 50])
    session.tables["requests"]["prompt_length"] = prompt_tokens
    info = session.info
    changes = {
        "runtime": runtime,
        "model": info.model.model_copy(update={"dtype": "bfloat16"} | model),
        "hardware": info.hardware.model_copy(update={"cpu_has_bfloat16": cpu_has_bfloat16}),
    }
    return replace(session, info=info.model_copy(update=changes))


def test_a_slow_prefill_in_emulated_bfloat16():
    (finding,) = findings(run_of())
    assert (finding.kind, finding.variants) == (
        "emulated_bfloat16",
        {"float32": {"dtype": "float32"}},
    )
    assert "3.00 s" in finding.evidence
    assert finding.cost == pytest.approx(3000 / 3100)


@pytest.mark.parametrize(
    "change",
    [
        {"prefill_ms": 900},
        {"prompt_tokens": 4},
        {"cpu_has_bfloat16": True},
        {"cpu_has_bfloat16": None},
        {"dtype": "float32"},
        {"device": "cuda:0"},
        {"runtime": "llama.cpp"},
    ],
    ids=str,
)
def test_it_needs_every_condition(change):
    assert findings(run_of(**change)) == []
