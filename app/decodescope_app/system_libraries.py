"""What Qt needs of a Linux system. Only the standard library, as the bootstrap imports it too."""

import ctypes
import sys

# Each library with the Debian package that holds it.
_ALWAYS = {
    "libglib-2.0.so.0": "libglib2.0-0",
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libfontconfig.so.1": "libfontconfig1",
    "libxkbcommon.so.0": "libxkbcommon0",
    "libdbus-1.so.3": "libdbus-1-3",
}
_FOR_A_WINDOW = {
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
}


def missing_packages(for_window: bool) -> list[str]:
    if sys.platform != "linux":
        return []
    needed = _ALWAYS | _FOR_A_WINDOW if for_window else _ALWAYS
    return [package for library, package in needed.items() if not _loads(library)]


def explain_missing(packages: list[str]) -> str:
    command = f"sudo apt-get install {' '.join(packages)}"
    return f"Qt lacks system libraries. On Debian or Ubuntu, run: {command}"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
