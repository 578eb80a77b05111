"""Sets up .venv with the tested versions, and Qt's system libraries. Quick when all is in place."""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
TESTED = ROOT / "packaging" / "tested-versions.txt"


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this script meets any Python)
        sys.exit("decodescope needs Python 3.11 or later. Name one: make run PYTHON=python3.11")
    install_system_libraries(for_window="--window" in sys.argv)
    install_packages()
    if "--llama-cpp" in sys.argv:
        install_llama_cpp()


def install_system_libraries(for_window: bool) -> None:
    # The package cannot be imported before it is installed.
    system = runpy.run_path(str(ROOT / "app" / "decodescope_app" / "system_libraries.py"))
    missing = system["missing_packages"](for_window)
    if not missing:
        return
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(system["explain_missing"](missing))
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-y", "-qq", *missing)


def install_packages() -> None:
    target = f"{ROOT}[dev]"
    recipe = os.fsencode(target) + TESTED.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    stamp, digest = VENV / "installed", hashlib.sha256(recipe).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print("Installing the tested versions into .venv. This takes a few minutes, once.", flush=True)
    if not any(BIN.glob("pip*")):
        run(sys.executable, "-m", "venv", VENV)
    run(BIN / "python", "-m", "pip", "install", "-c", TESTED, "-e", target)
    stamp.write_text(digest)


def install_llama_cpp() -> None:
    """The tests need it. The window builds it only when a GGUF is run."""
    if not subprocess.run(
        [BIN / "python", "-c", "import llama_cpp"], capture_output=True
    ).returncode:
        return
    if sys.platform == "linux" and not shutil.which("c++"):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            sys.exit("The tests build llama.cpp, which needs a C++ compiler. Install g++.")
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", "g++")
    print("Building llama.cpp. This takes a few minutes, once.", flush=True)
    build = runpy.run_path(str(ROOT / "engine" / "decodescope" / "llama_cpp_build" / "__init__.py"))
    run(BIN / "python", "-m", "pip", "install", "-c", TESTED, *build["pip_arguments"]())


def run(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, check=False).returncode:
        sys.exit(f"Set-up stopped, because this failed: {' '.join(words)}")


if __name__ == "__main__":
    main()
