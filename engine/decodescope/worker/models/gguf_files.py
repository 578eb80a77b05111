"""Finds a GGUF model by the name that its user knows it by."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.files import is_gguf
from decodescope.formatting import listed
from decodescope.stacks.ollama_store import OLLAMA_NAME, OllamaModel, find_in_ollama
from decodescope.worker.models.progress import OnProgress, bar_class

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*):(\w[\w.-]*)")


class GgufFiles(NamedTuple):
    # Several, for a model that is split.
    paths: tuple[Path, ...]
    # Of a hub repository.
    revision: str | None = None
    # For a model that Ollama has pulled.
    ollama: OllamaModel | None = None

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
    elif pulled := find_in_ollama(model):
        files = GgufFiles((pulled.layers["model"],), ollama=pulled)
    elif match := _ON_THE_HUB.fullmatch(model):
        return _on_the_hub(match[1], match[2], revision, report)
    elif ":" in model and OLLAMA_NAME.fullmatch(model):
        raise DecodescopeError(
            f"Ollama has not pulled {model} on this computer. Run `ollama pull {model}`, or "
            "set OLLAMA_MODELS to the folder of its models."
        )
    else:
        return None
    if files and revision:
        raise no_local_revision(model, revision)
    return files


def no_local_revision(model: str, revision: str) -> DecodescopeError:
    return DecodescopeError(
        f"The model {model} is local, so it has no revision {revision}. Leave that out."
    )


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
        names = _cached_listing(repository, folder.name) or [
            path.relative_to(folder).as_posix()
            for path in folder.rglob("*")
            if not _may_be_a_variant(path.name, repository, tag)
        ]
        if (cached := _tagged(names, tag)) and (folder / cached[0]).is_file():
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


def _cached_listing(repository: str, commit: str) -> list[str]:
    """Only newer versions of the hub's library keep one."""
    import huggingface_hub

    with suppress(Exception):
        files = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
        return [file.path for file in files]
    return []


def _may_be_a_variant(name: str, repository: str, tag: str) -> bool:
    """As m-UD-Q4_K_M.gguf is of Q4_K_M: the word before the tag is not of the model's name."""
    words = re.findall(r"[a-z0-9]+", name.lower().rpartition(tag.lower())[0])
    return len(words) > 1 and words[-1] not in re.findall(r"[a-z0-9]+", repository.lower())


def _tagged(names: list[str], tag: str) -> list[str]:
    """The parts of the model whose name ends with the tag. Of several, the plainest."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = sorted(
        (name for name in names if "mmproj" not in name and (ending.search(name) or name == tag)),
        key=lambda name: (len(name), name),
    )
    return [name for name in matches if _PART.sub("", name) == _PART.sub("", matches[0])]
