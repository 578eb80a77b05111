"""Starts an Ollama of our own, so that the user's keeps its loaded models and its folder."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from decodescope.stacks.ollama_store import DEFAULT_PARTS, LAYER_TYPE, OllamaModel

MODEL_NAME = "profiled"
_START_SECONDS, _END_SECONDS = 30, 5
# On Windows only an administrator can make a symbolic link.
_link = os.link if sys.platform == "win32" else os.symlink


def ollama_program() -> str | None:
    return shutil.which("ollama")


@contextmanager
def private_ollama(program: str, model: OllamaModel, template: str) -> Iterator[int]:
    """Gives its port on loopback. It has only this model, with `template` if that is not empty."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        _write_store(Path(home), model, template)
        variables = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            **dict.fromkeys(("OLLAMA_MODELS", "HOME", "USERPROFILE"), home),
        }
        silent = subprocess.DEVNULL
        process = psutil.Popen(
            [program, "serve"],
            env=os.environ | variables,
            stdin=silent,
            stdout=silent,
            stderr=silent,
        )
        try:
            _wait_for(port, process)
            yield port
        finally:
            # The model is in a child's memory, and must be gone before anything is timed.
            with suppress(psutil.Error):
                _end(process.children(recursive=True))
            _end([process])


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, _END_SECONDS)


def _wait_for(port: int, process: Any) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.02)
    raise OSError("`ollama serve` did not start")


def _write_store(folder: Path, model: OllamaModel, template: str) -> None:
    (blobs := folder / "blobs").mkdir()

    def entry(kind: str, source: Path | str) -> dict[str, Any]:
        # Ollama checks a blob against its digest only when it is pulled.
        digest = hashlib.sha256(kind.encode()).hexdigest()
        blob = blobs / f"sha256-{digest}"
        if isinstance(source, Path):
            _link(source.resolve(), blob)
        else:
            blob.write_bytes(source.encode())
        size = blob.stat().st_size
        return {"mediaType": LAYER_TYPE + kind, "digest": f"sha256:{digest}", "size": size}

    layers: dict[str, Path | str] = {**model.layers}
    config = {"model_format": "gguf"} | model.config
    if template:
        layers["template"], config["renderer"] = template, ""
    manifest = {
        "schemaVersion": 2,
        "config": entry("config", json.dumps(config)),
        "layers": [entry(kind, source) for kind, source in layers.items()],
    }
    registry, owner, _, tag = DEFAULT_PARTS
    (tags := folder / "manifests" / registry / owner / MODEL_NAME).mkdir(parents=True)
    (tags / tag).write_text(json.dumps(manifest))
