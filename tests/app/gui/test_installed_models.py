"""The models that are on this computer already, in the form and in the start view."""

import json

import pytest

from decodescope_app.gui.start.start_view import Choice, _fill_for


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"}
        for kind in ("model", "params")
    ]
    files = {
        "ollama/manifests/registry.ollama.ai/library/pirate/latest": json.dumps({"layers": layers}),
        "ollama/manifests/registry.ollama.ai/library/far/cloud": '{"layers": []}',
        "ollama/blobs/sha256-model": "",
        "ollama/blobs/sha256-params": '{"num_predict": 7}',
        **{
            f"hub/models--a--b/snapshots/c/{name}.gguf": ""
            for name in ("m-00001-of-00002", "m-00002-of-00002", "mmproj-F16")
        },
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    folders = {"OLLAMA_MODELS": "ollama", "HF_HUB_CACHE": "hub", "LLAMA_CACHE": "no", "HOME": "no"}
    for variable, folder in folders.items():
        monkeypatch.setenv(variable, str(tmp_path / folder))


def test_each_is_listed_and_runs_like_its_own_program(window, downloads):
    form = window.form
    (menu := form.picker.installed).aboutToShow.emit()
    choices = {action.text(): action for action in menu.actions() if action.isEnabled()}
    assert list(choices) == ["pirate:latest", "m-00001-of-00002.gguf"]
    choices["pirate:latest"].trigger()
    spec = form.spec()
    assert (spec.model, spec.like, spec.max_tokens) == ("pirate:latest", "ollama", 7)
    choices["m-00001-of-00002.gguf"].trigger()
    assert form.spec().like == "llama.cpp" and form.spec().model.endswith("00002.gguf")
    _fill_for(form, Choice("gguf", "pirate"))
    assert (form.spec().like, form.spec().max_tokens) == ("ollama", 7)
