"""Files that ship with decodescope."""

from pathlib import Path

EXAMPLES = Path(__file__).parent / "examples"
ICON = Path(__file__).with_name("icon.svg")
