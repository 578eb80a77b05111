"""Gives the viewer the whole product's metadata, with fewer dependencies."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface  # type: ignore


class ViewerMetadata(MetadataHookInterface):  # type: ignore[misc]
    def update(self, metadata: dict[str, Any]) -> None:
        checkout = Path(self.root).parent.parent
        whole = tomllib.loads((checkout / "pyproject.toml").read_text())
        for key in ("description", "requires-python", "scripts"):
            metadata[key] = whole["project"][key]
        version_file = checkout / whole["tool"]["hatch"]["version"]["path"]
        metadata["version"] = runpy.run_path(str(version_file))["__version__"] + "+viewer"
        lines = (checkout / "packaging" / "viewer-requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [line for line in lines if not line.startswith("#")]
