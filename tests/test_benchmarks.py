"""The benchmark is seldom run, so a test notices when the code that it imports has moved."""

from importlib import import_module

import pytest

from benchmarks import PARTS


@pytest.mark.parametrize("part", PARTS.split())
def test_each_part_can_be_imported(part):
    assert callable(import_module(f"benchmarks.{part}").rows)
