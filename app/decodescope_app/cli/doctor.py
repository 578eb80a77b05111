"""decodescope doctor"""

from importlib.metadata import version

from typer import Exit

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.presentation.blocks import FactList, Passage
from decodescope_app.cli.shared import options
from decodescope_app.cli.shared.terminal import print_blocks
from decodescope_app.qt import check_qt, display_problem
from decodescope_app.storage import sessions_folder


def doctor(ssh: options.Ssh = None, python: options.Python = None) -> None:
    """Check this installation: libraries, devices and Qt."""
    facts: dict[str, str] = {}
    problems: dict[str, str] = {}
    warnings: list[str] = []
    try:
        with Engine(ssh, python) as engine:
            installed = engine.ask("doctor")
        facts |= installed["versions"] | installed["missing"]
        facts |= {f"Device {name}": model for name, model in installed["devices"].items()}
        facts["Default device"] = next(iter(installed["devices"]))
        warnings = installed["warnings"]
    except DecodescopeError as error:
        problems["Engine"] = str(error)
    facts |= {name: version(name) for name in ("h5py", "PySide6-Essentials", "pyqtgraph")}
    try:
        check_qt()
        facts["PNG export"] = "ready"
        # A server without a display is healthy.
        facts["Window"] = display_problem() or "ready"
    except DecodescopeError as error:
        problems["Qt"] = str(error)
    facts["Window sessions"] = str(sessions_folder())
    facts |= {f"PROBLEM: {name}": problem for name, problem in problems.items()}
    # Outside the table, whose line breaks would spoil a command that is to be copied.
    passages = [Passage([f"Warning: {warning}"], is_warning=True) for warning in warnings]
    print_blocks([FactList(facts), *passages])
    if problems:
        raise Exit(1)
