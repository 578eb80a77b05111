"""Starts the real llama-server, Ollama and `transformers serve`, each on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Where `.ci/run` installs them.
_PREFIXES = Path(__file__).parents[1] / ".servers"
_PACKAGES = {"llama-server": "llama.cpp", "ollama": "ollama"}


def find(program):
    return shutil.which(program, path=_PREFIXES / _PACKAGES[program] / "bin") or shutil.which(
        program
    )


def how_to_get(program):
    package = _PACKAGES[program]
    command = f"micromamba create -p .servers/{package} -c conda-forge '{package}=*=cpu*'"
    return f"needs {program}: {command}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ask(url, body=None):
    """By the standard library, apart from the code under test."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextmanager
def _serving(command, port, ready, env=None):
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    process = psutil.Popen(list(map(str, command)), env=env, stdout=quiet, stderr=quiet)
    try:
        deadline = time.monotonic() + 180
        while True:
            with suppress(OSError):
                ask(url + ready)
                break
            assert process.poll() is None and time.monotonic() < deadline, (
                f"{command} did not start"
            )
            time.sleep(0.1)
        yield url
    finally:
        for each in [
            *(process.children(recursive=True) if process.poll() is None else ()),
            process,
        ]:
            with suppress(psutil.Error):
                each.kill()
        process.wait()


def llama_server(gguf, *options):
    port = free_port()
    command = [find("llama-server"), "-m", gguf, "-t", 1, "-c", 4096, "--metrics", "--port", port]
    return _serving([*command, *options], port, "/health")


@contextmanager
def ollama(gguf, folder):
    """With the one model smol."""
    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": folder / "models", "HOME": folder}
    env = os.environ | {name: str(value) for name, value in own.items()} | {"OLLAMA_NO_CLOUD": "1"}
    (folder / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread 1\n")
    with _serving([find("ollama"), "serve"], port, "/api/version", env) as url:
        create = [find("ollama"), "create", "smol", "-f", folder / "Modelfile"]
        subprocess.run(create, env=env, check=True, capture_output=True)
        yield url


def transformers_serve(model):
    port, program = free_port(), Path(sys.executable).with_name("transformers")
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", port, "--device", "cpu"]
    return _serving(command, port, "/health")
