"""A compiled kernel is reused only while all that went into it stays the same."""

import importlib
import sys

import pytest

from decodescope.worker.kernels import compiling

IMPORT = "from decodescope.worker.kernels.compiling import kernel\n"
SOURCES = {
    "__init__": "",
    "limits": "STEP = 1",
    "helper": f"{IMPORT}from .limits import STEP\n@kernel()\ndef helped(x): return x + STEP",
    "main": f"{IMPORT}from .helper import helped\n@kernel('i8(i8)')\ndef run(x): return helped(x)",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "own_kernels").mkdir()
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return folder


def as_in_a_new_process():
    compiling._version.cache_clear()
    try:
        return importlib.import_module("own_kernels.main").run
    finally:
        for name in [name for name in sys.modules if name.startswith("own_kernels")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "old", "new"), [("helper", "x +", "x * 2 +"), ("limits", "1", "11")]
)
def test_an_edit_to_another_file_reaches_the_kernel(package, file, old, new):
    assert as_in_a_new_process()(10) == 11
    assert as_in_a_new_process().stats.cache_hits
    cached = list(package.rglob("*.nb?"))
    (package / f"{file}.py").write_text(SOURCES[file].replace(old, new))
    assert as_in_a_new_process()(10) == 21
    assert len(list(package.rglob("*.nb?"))) == len(cached)
