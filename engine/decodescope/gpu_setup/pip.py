"""pip's commands, for the Python that is running."""

import shlex
import subprocess
import sys


def pip_install(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pip", "install", *arguments]


def format_command(command: list[str]) -> str:
    """As the user would type it."""
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
