"""The viewer's dependencies cannot drift from the whole product's, or from what it imports."""

import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
WHOLE = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
VIEWER = (ROOT / "packaging" / "viewer-requirements.txt").read_text().splitlines()[1:]
OURS = ("decodescope", "decodescope_app", "decodescope_assets")


def test_the_viewer_needs_just_what_is_imported_outside_the_engine_process():
    graph = grimp.build_graph(*OURS, include_external_packages=True, cache_dir=None)
    imported = {
        package
        for module in graph.modules
        if module.startswith(OURS) and not module.startswith("decodescope.worker")
        for package in graph.find_modules_directly_imported_by(module)
    }
    providers = packages_distributions()
    needed = {
        canonicalize_name(name) for package in imported for name in providers.get(package, ())
    }
    expected = [line for line in WHOLE if canonicalize_name(Requirement(line).name) in needed]
    assert expected == VIEWER
    assert not any(line.startswith("torch") for line in VIEWER)
