"""Where the tests' own files are."""

import gzip
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
FAULTY_SAMPLERS = Path(__file__).with_name("faulty_samplers.py")


def unpacked(name, folder):
    """Never make a fixture again: every release must open what the earlier ones saved."""
    (path := folder / name).write_bytes(gzip.decompress((FIXTURES / f"{name}.gz").read_bytes()))
    return path
