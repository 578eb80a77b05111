import itertools
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QLineEdit

import tiny
from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.grammar.engines import GRAMMAR_ENGINES
from decodescope.spec.resolving import make_spec
from decodescope_app.gui.window import Window
from loopback_ssh import running_sshd
from simulated.running import installed
from stand_in import StandIn

os.environ["QT_QPA_PLATFORM"] = "offscreen"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def simulated_cuda():
    if torch.cuda.is_available():
        pytest.skip("Triton is not interpreted beside a real GPU")
    pytest.importorskip("triton")
    from simulated.cuda import SimulatedCuda

    with installed(SimulatedCuda()) as simulated:
        yield simulated


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=pytest.mark.simulated_cuda),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def cuda(request):
    """For a test in this process, which runs on the simulated device and on a real one."""
    if request.param == "simulated":
        request.getfixturevalue("simulated_cuda")
    return torch.device("cuda:0")


@pytest.fixture(params=GRAMMAR_ENGINES)
def engine_name(request):
    return request.param


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODESCOPE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def engine():
    """Shared, since each new engine process spends seconds importing torch."""
    with Engine() as shared:
        yield shared


@pytest.fixture
def tiny_spec(tiny_model):
    defaults = {"model": tiny_model, "device": "cpu", "prompt": "Hello", "max_tokens": 24}
    return lambda **settings: make_spec(
        defaults | ({"prompt": ""} if "prompts" in settings else {}) | settings
    )


@pytest.fixture
def run(engine, tiny_spec, tmp_path):
    paths = (tmp_path / f"{number}.h5" for number in itertools.count())
    return lambda **settings: engine.run(tiny_spec(**settings), next(paths))


@pytest.fixture
def stand_in():
    """Starts scripted servers, and stops them after the test."""
    with ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(closing(StandIn(*args, **options)))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("ssh")) as started:
        yield started


@pytest.fixture
def run_on(tmp_path):
    """Runs on the server at a URL, and returns the session however it ended."""
    paths = (tmp_path / f"served-{number}.h5" for number in itertools.count())

    def run(url, key=None, **settings):
        prompt = {} if {"prompts", "prefix"} & set(settings) else {"prompt": "Hi"}
        with Server(url, key) as server:
            return server.run(make_spec({"detail": "timing"} | prompt | settings), next(paths))

    return run


@pytest.fixture
def cli(tmp_path):
    """Runs the installed command, with no display."""
    command = Path(sys.executable).with_name("decodescope")
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")

    def run(*words):
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        words = [command, *map(str, words)]
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def new_window(qtbot):
    def make():
        window = Window()
        qtbot.addWidget(window)
        window.resize(1280, 720)
        window.show()
        qtbot.waitExposed(window)
        return window

    return make


@pytest.fixture
def window(new_window):
    return new_window()


@pytest.fixture
def export_from_menu(qtbot):
    """Picks an entry of a window's Export menu, and gives its dialog a path."""

    def export(window, entry, path):
        def answer():
            dialog = QApplication.activeModalWidget()
            dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
            dialog.accept()

        (menu := window.toolbar.export_menu).aboutToShow.emit()
        (action,) = (action for action in menu.actions() if action.text().startswith(entry))
        QTimer.singleShot(0, answer)
        action.trigger()
        assert window.status.text.text() == f"Wrote {path}"
        return path

    return export


@pytest.fixture
def live_window(window, engine, tiny_spec):
    """Set up for a run that outlasts the test, on the shared engine."""
    own, window.live.engine = window.live.engine, engine
    window.form.fill(tiny_spec(grammar={"format": "regex", "text": "[a-z]{8000}"}, max_tokens=8000))
    yield window
    window.live.engine = own
