# PyInstaller's recipe for a stand-alone viewer, in dist/decodescope. Build it with `make viewer`.
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

root = Path(SPECPATH).parent
analysis = Analysis(
    [root / "app" / "decodescope_app" / "__main__.py"],
    pathex=[root / name for name in ("engine", "app", "assets")],
    datas=[
        (root / "assets" / "decodescope_assets", "decodescope_assets"),
        *collect_data_files("qtawesome"),
        # `doctor` lists their versions.
        *(it for name in ("h5py", "PySide6-Essentials", "pyqtgraph") for it in copy_metadata(name)),
    ],
    # The commands are imported by their names.
    hiddenimports=collect_submodules("decodescope_app.cli"),
    excludes=["decodescope.worker", "torch", "transformers", "pandas", "tkinter", "mypy", "pytest"],
)
program = EXE(PYZ(analysis.pure), analysis.scripts, exclude_binaries=True, name="decodescope")
COLLECT(program, analysis.binaries, analysis.datas, name="decodescope")
