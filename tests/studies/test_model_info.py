"""Inspecting a set takes short cuts, and must find what a run's own checks find."""

import json

import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.resolving import make_spec
from decodescope.studies.model_info import inspection
from decodescope.worker.models.libraries import load_without_weights
from decodescope.worker.tokenization.encoding import Encoder


@pytest.mark.parametrize("batch_characters", [1, 10**9])
def test_a_set_gets_the_checks_of_a_run(
    engine, tiny_model, tmp_path, monkeypatch, batch_characters
):
    monkeypatch.setattr(inspection, "_BATCH_CHARACTERS", batch_characters)
    files = load_without_weights(make_spec({"model": tiny_model, "prompt": "a"}), lambda *_: None)
    rows = [
        {"prompt": "The first prompt is shown in full. " * 3, "note": "a"},
        {"prompt": "~" * 2 * files.context_length, "remark": "b"},
        {"prompt": "a", "tok_ref_output_len": 1},
        {"prompt": "b", "reference": " " * 100 + "c"},
        {"prompt": "~" * 2 * files.context_length},
        {"tok_input": [10**6]},
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = make_spec({"model": tiny_model}, {"prompts": path})
    encoder = Encoder(spec, files.tokenizer, files.table, files.context_length)
    encoded, checks = encoder.encode()

    info = inspection.inspect_model(engine, spec, with_prompts=True)

    assert {check.kind: check.requests for check in info.checks} == {
        "too_long": (1, 4),
        "short_reference": (2,),
        "unusable": (5,),
    }
    assert (list(info.checks), list(info.notes)) == (checks, encoder.notes)
    assert list(info.prompt_ids) == encoded[0].ids.tolist()


def test_infills_and_other_prompts_are_refused_across_batches(engine, tiny_model, monkeypatch):
    monkeypatch.setattr(inspection, "_BATCH_CHARACTERS", 0)
    prompts = [{"prefix": "a", "suffix": "b"}, {"prefix": "c", "suffix": "d"}, "e"]
    markers = {"prefix_token": "5", "suffix_token": "6", "middle_token": "7"}
    spec = make_spec({"model": tiny_model, "prompts": prompts, "fim": markers})
    with pytest.raises(DecodescopeError, match="mixes infills"):
        inspection.inspect_model(engine, spec, with_prompts=True)
