"""A menu of the GGUF models that are already on this computer."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QMenu, QWidget

from decodescope.errors import DecodescopeError
from decodescope.files import expand_home
from decodescope.formatting import visible
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.spec.pasted.ollama_model import settings_of
from decodescope.stacks.ollama_store import find_in_ollama, names_in_ollama
from decodescope_app.gui.widgets.basic import link_button, tooltip

# A projector for pictures, and the later parts of a split model.
_NO_MODEL = re.compile(r"mmproj|-(?!00001)\d{5}-of-\d{5}\.gguf$")


class InstalledModels(QMenu):
    chosen = Signal(str)

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, toolTipsVisible=True)
        self.button = link_button("Installed…", self)
        self.aboutToShow.connect(self._fill)

    def _fill(self) -> None:
        """The folders are read each time, since a model may have been pulled meanwhile."""
        self.clear()
        groups = {"Ollama": {name: name for name in names_in_ollama()}}
        for owner, (folder, pattern) in _gguf_folders().items():
            groups[owner] = {str(path): path.name for path in _ggufs_in(folder, pattern)}
        for owner, models in groups.items():
            if models:
                self.addAction(owner).setEnabled(False)
            for name, title in models.items():
                action = self.addAction(visible(title).replace("&", "&&"))
                action.setToolTip(tooltip(name))
                action.triggered.connect(lambda _=False, name=name: self.chosen.emit(name))
        if self.isEmpty():
            self.addAction("No downloaded GGUF was found").setEnabled(False)


def _gguf_folders() -> dict[str, tuple[str, str]]:
    """Where each program keeps its downloads, and how they lie in there."""
    environment = os.environ
    caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    hub = f"{environment.get('HF_HOME', '~/.cache/huggingface')}/hub"
    return {
        "Hugging Face": (environment.get("HF_HUB_CACHE", hub), "models--*/snapshots/**/*.gguf"),
        "llama.cpp": (environment.get("LLAMA_CACHE", f"{caches}/llama.cpp"), "*.gguf"),
        "LM Studio": ("~/.lmstudio/models", "*/*/*.gguf"),
    }


def _ggufs_in(folder: str, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(
            path for path in expand_home(folder).glob(pattern) if not _NO_MODEL.search(path.name)
        )
    return []


def usual_settings(name: str) -> Changes:
    """Those that a GGUF begins with in the form, which cannot leave the token limit unset."""
    # A model that cannot be read is refused when it is run.
    with suppress(DecodescopeError):
        if model := find_in_ollama(name):
            limit = settings_of(model).get("max_tokens")
            return {"like": "ollama"} | ({"max_tokens": limit} if limit else {})
    return {"like": LLAMA_CPP}
