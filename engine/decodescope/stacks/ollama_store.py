"""The models that Ollama has on this computer, read from its folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.files import expand_home

OLLAMA_NAME = re.compile(r"(?:(?:(\w[\w.-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
LAYER_TYPE = "application/vnd.ollama.image."
# What a name leaves out: its registry, its owner, itself and its tag.
DEFAULT_PARTS = ("registry.ollama.ai", "library", "", "latest")
# For a user, and as Linux's service.
_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")


class OllamaModel(NamedTuple):
    # The file of each layer by its kind, such as model, template or system.
    layers: dict[str, Path]
    # It names the renderer, which some models have in place of a template.
    config: dict[str, Any]
    parameters: dict[str, Any]

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, map(str, self.parameters.get("stop") or ())))

    def text_of(self, kind: str) -> str | None:
        return self.layers[kind].read_text("utf-8", "replace") if kind in self.layers else None


def find_in_ollama(name: str) -> OllamaModel | None:
    if not (match := OLLAMA_NAME.fullmatch(name)):
        return None
    parts = (part or default for part, default in zip(match.groups(), DEFAULT_PARTS, strict=True))
    # Ollama's names match in any letter case.
    wanted = "/".join(parts).lower()
    found = (one for one in _manifests() if "/".join(one.parts[-4:]).lower() == wanted)
    if not (manifest := next(found, None)):
        return None
    try:
        model = _read(manifest)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DecodescopeError(
            f"Ollama's {name} has no GGUF that can be read on this computer. Pull it again."
        ) from error
    if "adapter" in model.layers:
        raise DecodescopeError(
            f"Ollama's {name} has an adapter, which cannot be applied here. Choose a merged model."
        )
    return model


def names_in_ollama() -> list[str]:
    """As `ollama list` gives them, without those that run in its cloud."""
    names = set()
    for manifest in _manifests():
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            _read(manifest)
            name = "/".join(manifest.parts[-4:-1]).removeprefix(f"{DEFAULT_PARTS[0]}/")
            names.add(f"{name.removeprefix(f'{DEFAULT_PARTS[1]}/')}:{manifest.name}")
    return sorted(names)


def _manifests() -> Iterator[Path]:
    own_folder = os.environ.get("OLLAMA_MODELS")
    for folder in [own_folder] if own_folder else _FOLDERS:
        with suppress(OSError):
            yield from expand_home(folder).glob("manifests/*/*/*/*")


def _read(manifest: Path) -> OllamaModel:
    def blob(entry: dict[str, str]) -> Path:
        path = manifest.parents[4] / "blobs" / Path(entry["digest"].replace(":", "-")).name
        return path.resolve(strict=True)

    listed = json.loads(manifest.read_bytes())
    layers = {
        layer["mediaType"].removeprefix(LAYER_TYPE): blob(layer)
        for layer in reversed(listed["layers"])
    }
    if "model" not in layers:
        raise LookupError
    config = json.loads(blob(listed["config"]).read_bytes()) if "config" in listed else {}
    parameters = json.loads(layers["params"].read_bytes()) if "params" in layers else {}
    return OllamaModel(layers, dict(config), dict(parameters))
