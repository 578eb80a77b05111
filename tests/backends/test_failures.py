"""Bad input and dead processes end in one plain message, and what was recorded is kept."""

import http.server
import math
import os
import signal
import threading
from pathlib import Path

import pytest

import tiny
from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_unusable
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.worker.__main__ import explain

ENDLESS = {"grammar": {"format": "regex", "text": "[a-z]{4000}"}, "max_tokens": 4000}


def after_tokens(count, action):
    done = []

    def on_update(update):
        if isinstance(update, Session) and len(update.tokens) >= count and not done:
            done.append(action())

    return on_update


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "./no-such-folder"}, "does not exist"),
        ({"model": "not a model"}, "There is no model"),
        ({"prompt": "x" * 5000}, "5,003 tokens long, and the model's context holds 4,096"),
        ({"device": "cuda:99"}, "not available"),
        ({"raw": True, "system": "Be brief"}, "needs a chat template"),
        ({"grammar": {"format": "gbnf", "text": 'root ::= "a" root'}}, "no sentences"),
        ({"grammar": {"format": "regex", "text": "(a", "engine": "llama.cpp"}}, "takes only JSON"),
        ({"sampling": {"top_p": 1.5}}, "top_p is 1.5; it should be less than or equal to 1"),
        ({"sampling": {"temperature": math.nan}}, "temperature is nan"),
        ({"batch_size": 257}, "batch_size is 257"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"temperature": 0}, "no setting named temperature"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_file(run, tmp_path, settings, message):
    with pytest.raises(DecodescopeError, match=message):
        run(**settings)
    assert not list(tmp_path.glob("*.h5"))
    assert run().outcome.status == "finished"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"junk", "Cannot load"),
        ("model.safetensors", None, "Cannot load"),
        ("config.json", b"{", "Cannot load"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_broken_model_folder(run, tmp_path, name, content, message):
    file = Path(tiny.save(tmp_path / "model"), name)
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(DecodescopeError, match=message):
        run(model=str(file.parent))


def test_a_models_code_runs_only_when_asked(run, tmp_path):
    folder = tiny.save_with_code(tmp_path / "model", mark := tmp_path / "ran")
    with pytest.raises(DecodescopeError, match="--trust-remote-code"):
        run(model=folder)
    assert not mark.exists()
    assert run(model=folder, trust_remote_code=True).outcome.status == "finished"
    assert mark.exists()


def test_nan_logits_fail_the_run_with_no_token(run, tmp_path):
    model = tiny.make_model()
    model.lm_head.weight.data[9] = math.nan
    session = run(model=tiny.save(tmp_path / "model", model))
    assert (session.outcome.status, len(session.tokens)) == ("failed", 0)
    assert "NaN" in session.outcome.message


def test_out_of_memory_is_named():
    import torch

    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert explain(failure.value).startswith("Out of memory")


def test_stop_keeps_the_tokens_and_the_model(engine, tiny_spec, tmp_path):
    stop, path = threading.Event(), tmp_path / "a.h5"
    session = engine.run(tiny_spec(**ENDLESS), path, stop=stop, on_update=after_tokens(5, stop.set))
    assert session.outcome.status == read_session(path).outcome.status == "stopped"
    assert 5 <= len(session.tokens) < 4000
    assert engine.pid


def test_stop_ends_a_process_that_does_not_answer(engine, tiny_spec, tmp_path):
    stop = threading.Event()
    freeze = after_tokens(5, lambda: (os.kill(engine.pid, signal.SIGSTOP), stop.set()))
    session = engine.run(tiny_spec(**ENDLESS), tmp_path / "a.h5", stop=stop, on_update=freeze)
    assert (session.outcome.status, engine.pid) == ("stopped", None)
    assert len(session.tokens) >= 5


def test_a_dead_engine_is_reported_and_replaced(engine, tiny_spec, run, tmp_path):
    crash = after_tokens(5, lambda: os.kill(engine.pid, signal.SIGABRT))
    engine.run(tiny_spec(**ENDLESS), tmp_path / "a.h5", on_update=crash)
    saved = read_session(tmp_path / "a.h5")
    assert saved.outcome.status == "failed" and "engine process died" in saved.outcome.message
    assert len(saved.tokens) >= 5
    assert run().outcome.status == "finished"


def test_an_unknown_model_is_told_from_an_unreachable_hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    from decodescope.worker.models.hub import resolve_revision

    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = (
            f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        with pytest.raises(DecodescopeError, match="not found on the hub"):
            resolve_revision("nobody/nothing", None)
        hub.shutdown()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DecodescopeError, match="Cannot reach"):
        resolve_revision("nobody/nothing", None)


def test_a_refusal_names_the_engines_that_accept(run):
    grammar = {"format": "json", "text": '{"type": "array", "uniqueItems": true}'}
    with pytest.raises(
        DecodescopeError, match=r"llguidance refused.*uniqueItems.*accept it: xgrammar"
    ):
        run(grammar=grammar)


def test_a_missing_extra_is_shown_with_its_install_command(monkeypatch):
    monkeypatch.setitem(
        GRAMMAR_ENGINES, "outlines", GRAMMAR_ENGINES["outlines"]._replace(module="not_installed")
    )
    assert why_unusable("outlines", "json").endswith("pip install outlines-core")
