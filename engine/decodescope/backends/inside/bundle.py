"""Packs the plug-in, with the modules that it imports, as a folder for vLLM's Python path."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import decodescope
from decodescope.backends.inside.messages import DETAIL_VARIABLE, FOLDER_VARIABLE
from decodescope.errors import DecodescopeError
from decodescope.files import write_text

# It has a name of its own, so that it neither hides nor meets an installed decodescope.
PACKAGE = "decodescope_plugin"
_ROOT, _PLUG_IN = Path(decodescope.__file__).parent, "worker/vllm_plugin"
_IMPORT = re.compile(r"^( *from )decodescope([\w.]*) import ", re.MULTILINE)


def plug_in_files() -> dict[str, str]:
    """Each file's text, by its path in the folder."""
    waiting = [path.relative_to(_ROOT).as_posix() for path in (_ROOT / _PLUG_IN).glob("*.py")]
    if not waiting:
        raise DecodescopeError(
            "This stand-alone viewer has no plug-in for vLLM. Install decodescope with pip."
        )
    sources = {"__init__.py": f'__version__ = "{decodescope.__version__}"\n'}
    while waiting:
        if (name := waiting.pop()) in sources or not (_ROOT / name).exists():
            continue
        text = (_ROOT / name).read_text(encoding="utf-8")
        sources[name] = _IMPORT.sub(rf"\1{PACKAGE}\2 import ", text)
        waiting += _files_imported_by(text)
        waiting += [f"{folder.as_posix()}/__init__.py" for folder in Path(name).parents[:-1]]
    about = f"{PACKAGE}-{decodescope.__version__}.dist-info"
    entry = f"{PACKAGE}.{_PLUG_IN.replace('/', '.')}.entry:register"
    return {f"{PACKAGE}/{name}": text for name, text in sources.items()} | {
        f"{about}/METADATA": (
            f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {decodescope.__version__}\n"
        ),
        f"{about}/entry_points.txt": f"[vllm.general_plugins]\ndecodescope = {entry}\n",
    }


def _files_imported_by(source: str) -> Iterator[str]:
    """All that an import may mean, since a name can be a module, a package or neither."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("decodescope."):
            module = str(node.module).removeprefix("decodescope.").replace(".", "/")
            yield from (f"{module}.py", f"{module}/__init__.py")
            yield from (f"{module}/{alias.name}.py" for alias in node.names)


def plug_in_environment(folder: str, detail: str) -> dict[str, str]:
    return {FOLDER_VARIABLE: folder, DETAIL_VARIABLE: detail}


def write_plug_in(folder: Path) -> None:
    files = plug_in_files()
    try:
        if folder.exists() and any(folder.iterdir()):
            raise DecodescopeError(f"{folder} is not empty. Name a new folder for the plug-in.")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_text(text, folder / name, overwrite=False)
    except OSError as error:
        raise DecodescopeError(f"Cannot write {folder}: {error.strerror}.") from error
