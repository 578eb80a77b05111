"""Installs the viewer and then the whole wheel over it, and uses each outside the checkout."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTED = ROOT / "packaging" / "tested-versions.txt"
_OPEN_THE_WINDOW = """
from decodescope_app.qt import application
from decodescope_assets import EXAMPLES, ICON
app = application(headless=True)
from decodescope_app.gui.window import Window
window = Window()
window.draw()
assert ICON.exists() and window.form.spec().grammar
print(EXAMPLES / "date.yaml")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["DECODESCOPE_HOME"] = folder
        scripts = Path(folder, "venv", "Scripts" if sys.platform == "win32" else "bin")
        python, command = scripts / "python", scripts / "decodescope"
        install = (python, "-m", "pip", "install", "--no-compile", "-c", TESTED)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (wheel,) = Path().glob("*.whl")
        run(sys.executable, "-m", "venv", "venv")

        run(*install, ROOT / "packaging" / "viewer")
        run(python, "-m", "pip", "check")
        Path("a.h5").write_bytes(
            gzip.decompress((ROOT / "tests/fixtures/format-1.h5.gz").read_bytes())
        )
        run(command, "compare", "a.h5", "a.h5")
        for name in ("a.png", "a.md", "a.csv", "a.json"):
            run(command, "export", "a.h5", "-o", name)
        example = run(python, "-c", _OPEN_THE_WINDOW).strip()
        job = ("run", "--config", example, "--json", "-o")
        if "pip install torch" not in run(command, *job, "b.h5", status=2):
            sys.exit("The viewer did not say what to install.")
        elsewhere = json.loads(run(command, *job, "b.h5", "--python", sys.executable))

        run(*install, wheel)
        if "+viewer" in run(python, "-m", "pip", "list"):
            sys.exit("The wheel did not replace the viewer.")
        here = json.loads(run(command, *job, "c.h5"))
        if here["requests"][0]["text"] != elsewhere["requests"][0]["text"]:
            sys.exit("The wheel's engine and the checkout's gave different outputs.")
        os.chdir(ROOT)
    print("The viewer and the whole wheel both work.")


def run(*command: object, status: int = 0) -> str:
    """Its output, or its message if it is meant to fail."""
    words = [str(word) for word in command]
    ran = subprocess.run(words, capture_output=True, text=True, check=False)
    if ran.returncode != status:
        sys.exit(f"This ended with {ran.returncode}: {' '.join(words)}\n{ran.stdout}{ran.stderr}")
    return ran.stderr if status else ran.stdout


if __name__ == "__main__":
    main()
