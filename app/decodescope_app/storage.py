"""Where the window keeps its sessions."""

import os
from datetime import datetime
from pathlib import Path

import platformdirs

from decodescope.errors import DecodescopeError


def data_folder() -> Path:
    chosen = os.environ.get("DECODESCOPE_HOME")
    return Path(chosen).absolute() if chosen else platformdirs.user_data_path("decodescope", False)


def sessions_folder() -> Path:
    return data_folder() / "sessions"


def private_folder(name: str) -> Path:
    """Sessions and set-ups hold prompts, which other accounts need not see."""
    folder = data_folder() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DecodescopeError(
            f"Cannot create {folder}: {error.strerror}. Set DECODESCOPE_HOME to another folder."
        ) from error
    return folder


def new_session_path() -> Path:
    return private_folder("sessions") / f"{datetime.now().strftime('%Y-%m-%d_%H-%M-%S.%f')[:-3]}.h5"
