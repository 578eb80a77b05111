"""What `make` installs, by the commands that it would run."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from decodescope.gpu_setup.torch_builds import TORCH_RELEASE
from gpu_mocks import H100, RTX_5090, T4, V100, fake_nvidia_smi, fake_program, isolate

PACKAGING = Path(__file__).parent.parent / "packaging"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Sets up an environment whose Python only logs its arguments, and returns the new lines."""
    isolate(monkeypatch, tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    install_packages = runpy.run_path(str(PACKAGING / "bootstrap.py"))["install_packages"]
    install_packages.__globals__.update(VENV=tmp_path, BIN=tmp_path)
    (tmp_path / "pip").touch()

    def install(then=""):
        (log := tmp_path / "log").write_text("")
        fake_program(tmp_path, "python", f'echo "$@" >> {log}; {then}')
        install_packages()
        return log.read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("platform", "driver", "gpus", "tag"),
    [
        ("linux", 580, [H100], None),
        ("linux", 550, [H100], "cu126"),
        ("linux", 580, [V100], "cu126"),
        ("linux", 580, [T4, V100], "cu126"),
        # No build fits until the driver is updated, and then PyPI's does.
        ("linux", 570, [RTX_5090], None),
        ("linux", 470, [T4], None),
        ("win32", 580, [RTX_5090], "cu130"),
        ("win32", None, [], None),
    ],
)
def test_torch_fits_the_gpu_and_its_driver(
    install, tmp_path, monkeypatch, platform, driver, gpus, tag
):
    if gpus:
        fake_nvidia_smi(tmp_path, driver, *gpus)
    monkeypatch.setattr(sys, "platform", platform)
    *first, last = install()
    expected = (
        f"-m pip install torch==2.13.0+{tag} --index-url https://download.pytorch.org/whl/{tag}"
    )
    assert first == ([expected] if tag else [])
    assert last.endswith("[dev]")
    assert install() == []


def test_an_earlier_set_up_gets_the_build_and_a_failure_does_not_stop_it(install, tmp_path, capsys):
    assert len(install()) == 1
    fake_nvidia_smi(tmp_path, 550, H100)
    assert len(install(then='case "$*" in *cu126*) exit 1;; esac')) == 2
    assert "could not be installed" in capsys.readouterr().out


def test_the_builds_are_those_of_the_tested_release():
    assert f"torch=={TORCH_RELEASE}" in (PACKAGING / "tested-versions.txt").read_text().split()


def test_it_needs_only_the_standard_library():
    script = (
        f"import runpy; bootstrap = runpy.run_path({str(PACKAGING / 'bootstrap.py')!r})\n"
        "bootstrap['torch_for_the_gpu']()\n"
        "from decodescope.llama_cpp_build import pip_arguments; pip_arguments()"
    )
    subprocess.run([sys.executable, "-I", "-S", "-c", script], check=True)
