"""Ctrl+C before a command or the window has begun its work."""

import os
import subprocess
import sys

import pytest

# It presses Ctrl+C as a module is imported, and hides the exception as some native libraries do.
PROGRAM = """
import runpy, signal, sys

module, entry, *sys.argv[1:] = sys.argv[1:]

class Interrupter:
    def find_spec(self, name, path, target=None):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException as error:
                raise ImportError("could not start") from error

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
if entry == "module":
    runpy.run_module("decodescope_app", run_name="__main__")
from decodescope_app.cli.main import main
main()
"""


@pytest.mark.parametrize("entry", ["script", "module"])
@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("decodescope", ["doctor"]),
        ("typer", ["--help"]),
        ("numpy", ["report", "a.h5"]),
        ("PySide6.QtWidgets", []),
    ],
)
def test_ctrl_c_during_an_import_exits_in_silence(entry, module, words):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM, module, entry, *words],
        env=os.environ | {"QT_QPA_PLATFORM": "offscreen"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (ended.returncode, ended.stderr) == (130, "")
