"""GGUF models by the names that their users know them by."""

import json
import shutil
from types import SimpleNamespace

import pytest

import tiny
from decodescope.errors import DecodescopeError
from decodescope.stacks.ollama_store import names_in_ollama
from decodescope.worker.models.gguf_files import find_gguf
from ggufs import save_gguf
from in_process import run_here


@pytest.fixture
def tokens_of(tiny_spec):
    return lambda model, **more: run_here(tiny_spec(model=str(model), **more)).tokens["id"].tolist()


@pytest.fixture
def whole(tmp_path):
    return save_gguf(tmp_path / "whole.gguf", tiny.make_model())


def test_any_part_of_a_split_model_and_a_blob(tokens_of, whole, tmp_path):
    save_gguf(tmp_path / "m.gguf", tiny.make_model(), split_max_tensors=8)
    blob = shutil.copy(whole, tmp_path / "sha256-0a")
    assert tokens_of(tmp_path / "m-00002-of-00003.gguf") == tokens_of(blob) == tokens_of(whole)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(DecodescopeError, match=r"lacks its part .*m-00003"):
        find_gguf(str(tmp_path / "m-00001-of-00003.gguf"), None)


def test_a_model_that_ollama_has_pulled(tokens_of, tiny_spec, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    (tags := store / "manifests/registry.ollama.ai/library/tiny3.1").mkdir(parents=True)
    (store / "blobs").mkdir()
    shutil.copy(whole, store / "blobs/sha256-aa")
    (store / "blobs/sha256-bb").write_text('{"top_k": 2, "repeat_penalty": 1}')
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in (("model", "aa"), ("params", "bb"))
    ]
    for tag in ("latest", "1b-q4_K_M"):
        (tags / tag).write_text(json.dumps({"layers": layers}))
    raw = {"raw": True, "sampling.temperature": 0}
    named, tagged, plain = (
        run_here(tiny_spec(model=str(model), **raw)).output_ids(0).tolist()
        for model in ("tiny3.1", "Tiny3.1:1b-q4_k_m", whole)
    )
    assert named == tagged == plain
    sampling = run_here(tiny_spec(model="tiny3.1", raw=True)).info.spec.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.8, 2, 1)
    assert names_in_ollama() == ["tiny3.1:1b-q4_K_M", "tiny3.1:latest"]
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    with pytest.raises(DecodescopeError, match=r"Only Ollama can make the prompt.*--server"):
        run_here(tiny_spec(model="tiny3.1"))
    with pytest.raises(DecodescopeError, match=r"ollama pull tiny3\.1:7b"):
        find_gguf("tiny3.1:7b", None)


def test_a_quantisation_of_a_hub_repository(tmp_path, monkeypatch):
    held = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "mmproj-F16.gguf", "README.md"]
    held += [f"F16/m-f16-0000{part}-of-00002.gguf" for part in (1, 2)]
    snapshot, fetched = tmp_path / "c0ffee", []

    def download(repository, allow_patterns, **_):
        fetched.extend(allow_patterns)
        for name in allow_patterns:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).touch()
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: held)
    for name in ("owner/m-GGUF:q4_k_m", "hf.co/owner/m-GGUF:Q4_K_M"):
        assert find_gguf(name, None)[:2] == ((snapshot / held[0],), "c0ffee")
    assert len(find_gguf("owner/m-GGUF:F16", None).paths) == 2 and fetched == [held[0], *held[-2:]]
    with pytest.raises(DecodescopeError, match=r"no GGUF named Q2_K\. It has: m-Q4_K_M"):
        find_gguf("owner/m-GGUF:Q2_K", None)


@pytest.mark.parametrize(
    ("cached", "tag", "listing", "found", "is_asked"),
    [
        ("m-UD-Q4_K_M", "Q4_K_M", [], "m-Q4_K_M", True),
        ("m-UD-Q4_K_M", "Q4_K_M", ["m-Q4_K_M", "m-UD-Q4_K_M"], "m-Q4_K_M", True),
        ("m-UD-Q4_K_M", "Q4_K_M", ["m-UD-Q4_K_M"], "m-UD-Q4_K_M", False),
        ("m-UD-Q4_K_M", "UD-Q4_K_M", [], "m-UD-Q4_K_M", False),
        ("m-Q4_K_M", "Q4_K_M", [], "m-Q4_K_M", False),
        ("m-1b.Q4_K_M", "Q4_K_M", [], "m-1b.Q4_K_M", False),
    ],
)
def test_a_cached_variant_is_not_taken_for_the_plain_file(
    tmp_path, monkeypatch, cached, tag, listing, found, is_asked
):
    (tmp_path / f"{cached}.gguf").touch()
    asked, tree = [], [SimpleNamespace(path=f"{name}.gguf") for name in listing]

    def list_files(repository, **_):
        asked.append(repository)
        return ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"]

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))
    monkeypatch.setattr("huggingface_hub.list_repo_files", list_files)
    monkeypatch.setattr(
        "huggingface_hub.get_cached_repo_tree", lambda *_, **__: tree, raising=False
    )
    assert (find_gguf(f"o/m-1B-GGUF:{tag}", None).path.stem, bool(asked)) == (found, is_asked)
