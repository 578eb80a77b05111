"""Finds a GGUF model by the name that its user knows it by."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.files import expand_home, is_gguf
from decodescope.formatting import listed
from decodescope.worker.models.progress import OnProgress, bar_class

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*):(\w[\w.-]*)")
_OLLAMA_NAME = re.compile(r"(?:(?:(\w[\w.-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
# Where Ollama keeps its models: for a user, and as Linux's service.
_OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_LAYER = "application/vnd.ollama.image."


class GgufFiles(NamedTuple):
    # Several, for a model that is split.
    paths: tuple[Path, ...]
    # Of a hub repository.
    revision: str | None = None
    # For a model that Ollama has pulled.
    ollama_parameters: dict[str, Any] | None = None

    @property
    def path(self) -> Path:
        return self.paths[0]


def find_gguf(
    model: str, revision: str | None, report: OnProgress = lambda *_: None
) -> GgufFiles | None:
    """None for what is no GGUF: a folder, or a repository of transformers' files."""
    # Path's own methods raise on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        files = GgufFiles(_parts(Path(path))) if is_gguf(Path(path)) else None
    elif model.lower().endswith(".gguf"):
        raise DecodescopeError(f"The model {model} does not exist. Check its path.")
    elif not (files := _in_ollama(model)) and (match := _ON_THE_HUB.fullmatch(model)):
        return _on_the_hub(match[1], match[2], revision, report)
    elif not files and ":" in model and _OLLAMA_NAME.fullmatch(model):
        raise DecodescopeError(
            f"Ollama has not pulled {model} on this computer. Run `ollama pull {model}`, or "
            "set OLLAMA_MODELS to the folder of its models."
        )
    if files and revision:
        raise DecodescopeError(
            f"The model {model} is local, so it has no revision {revision}. Leave that out."
        )
    return files


def _parts(path: Path) -> tuple[Path, ...]:
    """Any part names the whole."""
    if not (match := _PART.search(path.name)):
        return (path,)
    stem, count = path.name[: match.start()], match[2]
    parts = tuple(
        path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)
    )
    if missing := next((part for part in parts if not part.is_file()), None):
        raise DecodescopeError(f"The model lacks its part {missing}. Download it.")
    return parts or (path,)


def _in_ollama(model: str) -> GgufFiles | None:
    if not (match := _OLLAMA_NAME.fullmatch(model)):
        return None
    defaults = ("registry.ollama.ai", "library", "", "latest")
    steps = (part or default for part, default in zip(match.groups(), defaults, strict=True))
    pattern = "/".join(["manifests", *steps])
    own_folder = os.environ.get("OLLAMA_MODELS")
    for folder in (expand_home(name) for name in ([own_folder] if own_folder else _OLLAMA_FOLDERS)):
        with suppress(OSError):
            for manifest in folder.glob("manifests/*/*/*/*"):
                # Ollama's names match in any letter case.
                if manifest.relative_to(folder).as_posix().lower() == pattern.lower():
                    return _from_manifest(model, manifest, folder / "blobs")
    return None


def _from_manifest(model: str, manifest: Path, blobs: Path) -> GgufFiles:
    try:
        layers = {
            layer["mediaType"].removeprefix(_LAYER): blobs
            / Path(layer["digest"].replace(":", "-")).name
            for layer in reversed(json.loads(manifest.read_bytes())["layers"])
        }
        parameters = dict(json.loads(layers["params"].read_bytes())) if "params" in layers else {}
        weights = layers["model"]
        weights.stat()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DecodescopeError(
            f"Ollama's {model} has no GGUF that can be read on this computer. Pull it again."
        ) from error
    if "adapter" in layers:
        raise DecodescopeError(
            f"Ollama's {model} has an adapter, which cannot be applied here. Choose a merged model."
        )
    return GgufFiles((weights,), ollama_parameters=parameters)


def _on_the_hub(repository: str, tag: str, revision: str | None, report: OnProgress) -> GgufFiles:
    """A copy in the cache needs no network."""
    import huggingface_hub

    from decodescope.worker.models.hub import hub_errors

    with suppress(OSError, ValueError, DecodescopeError):
        folder = Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        )
        if cached := _tagged(
            [path.relative_to(folder).as_posix() for path in folder.rglob("*")], tag
        ):
            return GgufFiles(_parts(folder / cached[0]), folder.name)
    with hub_errors(repository, revision):
        names = huggingface_hub.list_repo_files(repository, revision=revision)
    if not (wanted := _tagged(names, tag)):
        held = listed([name for name in names if name.lower().endswith(".gguf")])
        raise DecodescopeError(f"{repository} has no GGUF named {tag}. It has: {held}.")
    with hub_errors(repository, revision):
        bar = bar_class("Downloading the model", report)
        folder = Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=wanted, tqdm_class=bar
            )
        )
    return GgufFiles(_parts(folder / wanted[0]), folder.name)


def _tagged(names: list[str], tag: str) -> list[str]:
    """The parts of the model whose name ends with the tag. Of several, the plainest."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = sorted(
        (name for name in names if "mmproj" not in name and (ending.search(name) or name == tag)),
        key=lambda name: (len(name), name),
    )
    return [name for name in matches if _PART.sub("", name) == _PART.sub("", matches[0])]
