"""An Ollama model that runs here, held to what the real Ollama does with it."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import real_servers
from real_servers import ask
from served import QUESTION

pytestmark = [pytest.mark.servers, pytest.mark.real_model]

TEMPLATE = "{{ range .Messages }}### {{ .Role }}\n{{ .Content }}\n{{ end }}### assistant\n"
MODELFILE = f"""TEMPLATE \"\"\"{TEMPLATE}\"\"\"
SYSTEM You are a pirate.
MESSAGE user Ahoy?
MESSAGE assistant Arr.
PARAMETER stop "###"
PARAMETER temperature 0
PARAMETER repeat_penalty 1
PARAMETER num_predict 21
"""
CHAT = {"model": "pirate", "messages": [{"role": "user", "content": QUESTION}], "stream": False}


@pytest.fixture(scope="module")
def store(gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with real_servers.ollama(gguf, folder, pirate=MODELFILE) as url:
        yield url, folder / "models"


@pytest.fixture
def url(store, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store[1]))
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    monkeypatch.setenv("PATH", str(Path(real_servers.installed("ollama")).parent), os.pathsep)
    return store[0]


def ollamas():
    return {one.pid for one in psutil.process_iter(["name"]) if one.info["name"] == "ollama"}


def answer(cli, *words):
    done = cli("run", "--prompt", QUESTION, "-o", "a.h5", "--overwrite", "--json", *words)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)["requests"][0]


def test_its_template_messages_stops_and_parameters_take_effect(url, cli):
    theirs, running = ask(f"{url}/api/chat", CHAT), ollamas()
    ours = answer(cli, "--model", "pirate")
    assert ours["prompt_tokens"] == theirs["prompt_eval_count"]
    assert (ours["text"], ours["finish_reason"]) == (theirs["message"]["content"], "stop")
    assert ollamas() <= running
    theirs = ask(f"{url}/api/chat", CHAT | {"options": {"stop": ["~~"]}})
    ours = answer(cli, "--model", "pirate", "--stop", "~~")
    assert (ours["text"], ours["output_tokens"]) == (theirs["message"]["content"], 21)
    longer = answer(cli, "--model", "pirate", "--stop", "~~", "--min-tokens", 30)
    assert longer["output_tokens"] >= 30
    assert answer(cli, "--model", "pirate", "--max-tokens", 2)["output_tokens"] == 2


def test_inspect_shows_its_prompt_also_through_a_running_ollama(url, cli, monkeypatch):
    theirs = ask(f"{url}/api/chat", CHAT | {"_debug_render_only": True})["_debug_info"]
    shown = [json.loads(cli("inspect", "pirate", "--prompt", QUESTION, "--json").stdout)]
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OLLAMA_HOST", url)
    shown.append(json.loads(cli("inspect", "pirate", "--prompt", QUESTION, "--json").stdout))
    for info in shown:
        assert info["prompt_text"] == theirs["rendered_template"] and not info["checks"]
        assert (info["chat_template"], info["stop"]) == (TEMPLATE, ["###"])
        assert info["system"] == "You are a pirate."


def test_its_modelfile_gives_the_same_answer(url, gguf, cli, tmp_path):
    theirs = ask(f"{url}/api/chat", CHAT)
    show = ["ollama", "show", "--modelfile", "pirate"]
    shown = subprocess.check_output(show, env=os.environ | {"OLLAMA_HOST": url}, text=True)
    for text in (f"FROM {gguf}\n{MODELFILE}", shown):
        (tmp_path / "Modelfile").write_text(text)
        ours = answer(cli, "--config", "Modelfile")
        assert ours["prompt_tokens"] == theirs["prompt_eval_count"]
        assert ours["text"] == theirs["message"]["content"]


def test_inspect_finds_what_a_template_drops(url, cli):
    words = ["--prompt", QUESTION, "--ollama-template", "Q: {{ .Prompt }}", "--system", "Be brief."]
    done = cli("inspect", "smol", *words)
    assert done.returncode == 1 and "lost text" in done.stdout
