"""A model is run as transformers' own loop runs it, or it is refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from decodescope.errors import DecodescopeError
from decodescope.presentation.setup import describe_setup
from decodescope.spec.settings import nested
from decodescope.studies.model_info.inspection import ask_for_recommended
from families import FAMILIES, make_family
from ggufs import save_gguf

GREEDY = {"sampling": {"temperature": 0}, "raw": True, "max_tokens": 20, "min_tokens": 20}


def assert_as_generate(session, model):
    for request in range(len(session.requests)):
        expected = tiny.greedy(model, session.prompt_ids(request).tolist(), 20, min_new_tokens=20)
        assert session.output_ids(request).tolist() == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gets_the_tokens_of_generate(run, tmp_path, family):
    folder = tiny.save(tmp_path / "model", model := make_family(family))
    assert_as_generate(
        run(model=folder, prompts=["The tide is", "Low"], batch_size=2, **GREEDY), model
    )


def test_drafts_that_cross_longropes_limit_change_nothing(run, tmp_path, tiny_model):
    folder = tiny.save(tmp_path / "model", model := make_family("phi3 longrope"))
    # The one is nearly always right, and the other nearly always wrong.
    for draft in (folder, tiny_model):
        speculation = {"draft": draft, "max_draft_len": 4, "baseline": False}
        session = run(
            model=folder, prompts=["The tide is", "Low", "High"], speculation=speculation, **GREEDY
        )
        assert_as_generate(session, model)


def amend_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "tensor", "message"),
    [
        ({}, "model.layers.0.mlp.up_proj.weight_scale", "does not use, such as .*weight_scale"),
        ({}, "model.layers.2.mlp.up_proj.weight", "does not use, such as model.layers.2"),
        ({"quantization_config": {"quant_method": "novel"}}, None, "quantised by novel"),
        ({"rope_parameters": {"rope_theta": 1e4, "factor": 8.0}}, None, r"RoPE .*\(factor\)"),
        ({}, "vision_tower.weight", None),
        ({"num_nextn_predict_layers": 1}, "model.layers.2.mlp.up_proj.weight", None),
    ],
)
def test_what_the_loader_did_not_use_is_a_refusal(run, tmp_path, config, tensor, message):
    tiny.save(folder := tmp_path / "model")
    amend_json(folder / "config.json", config)
    if tensor:
        weights = load_file(folder / "model.safetensors") | {tensor: torch.ones(1)}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if not message:
        assert run(model=str(folder)).outcome.status == "finished"
        return
    with pytest.raises(DecodescopeError, match=message):
        run(model=str(folder))


@pytest.mark.parametrize(
    ("amend", "message"),
    [
        (lambda file: file.add_tensor("rope_freqs.weight", np.ones(4, "f4")), "rope_freqs.weight"),
        (lambda file: file.add_rope_scaling_factor(8.0), "llama.rope.scaling.factor"),
        (lambda file: file.add_tensor("blk.0.attn_q.bias", np.ones(32, "f4")), "32 weights"),
    ],
)
def test_so_it_is_in_a_gguf(run, tmp_path, amend, message):
    with pytest.raises(DecodescopeError, match=message):
        run(model=save_gguf(tmp_path / "a.gguf", tiny.make_model(), amend), runtime="transformers")


def test_generation_config_recommends_or_is_refused(run, engine, tiny_spec, tmp_path):
    folder = tiny.save(tmp_path / "model")
    amend_json(
        file := tmp_path / "model/generation_config.json",
        {"do_sample": True, "top_k": 3, "temperature": 0.6},
    )
    assert "temperature 0.6, top-k 3" in describe_setup(run(model=folder))["Recommended"]
    settings = ask_for_recommended(engine, tiny_spec(model=folder))
    session = run(model=folder, **nested(settings))
    assert session.probes["kept_count"].max() == 3 and "Recommended" not in describe_setup(session)
    file.write_text(file.read_text()[:-9])
    with pytest.raises(DecodescopeError, match=r"generation_config.json .* cut off"):
        run(model=folder)
