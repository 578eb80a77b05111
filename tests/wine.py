"""Windows' own Python under Wine, with what the install without torch needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PREFIX = ROOT / ".servers" / "windows"
_COMPILER = "x86_64-w64-mingw32-gcc"
# Extensions that are written in Rust ask for this, which Wine 8 lacks.
_PROCESS_PRNG = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return SystemFunction036(data, size);
}
"""


def is_available():
    return bool(shutil.which("wine") and shutil.which(_COMPILER))


def run(*words, **options):
    """Python cannot start on an inherited file there, so it gets pipes."""
    folders = (PREFIX / "python", PREFIX / "python" / "Library" / "bin")
    own = {
        "WINEPREFIX": str(PREFIX / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        "WINEPATH": ";".join(f"Z:{folder}" for folder in folders),
        "PYTHONPATH": ";".join(f"Z:{ROOT / name}" for name in ("engine", "app", "assets", "tests")),
        "PYTHONPYCACHEPREFIX": f"Z:{PREFIX / 'cache'}",
    }
    command = ["wine", *map(str, words)]
    pipes = {"input": "", "capture_output": True, "text": True}
    return subprocess.run(command, env=os.environ | own, timeout=300, **pipes, **options)


def python(*words, **options):
    return run(PREFIX / "python" / "python.exe", *words, **options)


def install(_):
    folder = PREFIX / "python"
    # 3.12 calls a function that Wine 8 lacks.
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
    subprocess.run([*create, "--platform", "win-64", "--prefix", folder, "python=3.11"], check=True)
    # pip judges the markers by the host. The tested Qt does not load under Wine 8.
    lines = (ROOT / "packaging" / "viewer-requirements.txt").read_text().splitlines()
    needed = [line for line in lines if not line.startswith(("#", "uvloop"))]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    pip += ["--target", folder / "Lib" / "site-packages", "--platform", "win_amd64"]
    pip += ["--python-version", "3.11", "colorama", "tzdata", "PySide6-Essentials==6.8.*"]
    subprocess.run([*pip, *needed], check=True)
    build = [_COMPILER, "-shared", "-x", "c", "-", "-o", folder / "bcryptprimitives.dll"]
    subprocess.run([*build, "-ladvapi32"], input=_PROCESS_PRNG, text=True, check=True)
    run("wineboot", "--init", check=True)
    run("winecfg", "-v", "win10", check=True)
