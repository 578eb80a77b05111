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
# The parts that are imported from there need only the standard library.
sys.path.insert(0, str(ROOT / "engine"))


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
    target, torch_arguments = f"{ROOT}[dev]", torch_for_the_gpu()
    recipe = os.fsencode(target) + TESTED.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    recipe += " ".join(torch_arguments).encode()
    stamp, digest = VENV / "installed", hashlib.sha256(recipe).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print("Installing the tested versions into .venv. This takes a few minutes, once.", flush=True)
    if not any(BIN.glob("pip*")):
        run(sys.executable, "-m", "venv", VENV)
    pip_install = [str(BIN / "python"), "-m", "pip", "install"]
    # The window and the CPU work with any torch, so this failure does not stop the set-up.
    if torch_arguments and subprocess.run([*pip_install, *torch_arguments]).returncode:
        print(
            "The build of torch for your GPU could not be installed, so PyPI's is used. "
            "`.venv/bin/decodescope doctor` prints the command that tries again.",
            flush=True,
        )
    run(*pip_install, "-c", TESTED, "-e", target)
    stamp.write_text(digest)


def torch_for_the_gpu() -> list[str]:
    """pip's arguments, where PyPI's torch does not fit the GPU or its driver and another does."""
    from decodescope.gpu_setup.nvidia import nvidia_gpus
    from decodescope.gpu_setup.torch_builds import fitting_build

    build = fitting_build(nvidia_gpus())
    return build.pip_arguments() if build and not build.is_on_pypi else []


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
    from decodescope.llama_cpp_build import pip_arguments

    run(BIN / "python", "-m", "pip", "install", "-c", TESTED, *pip_arguments())


def run(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, check=False).returncode:
        sys.exit(f"Set-up stopped, because this failed: {' '.join(words)}")


if __name__ == "__main__":
    main()
