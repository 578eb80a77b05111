"""The decode loop, and what takes a run to it. Start at `loop.py`."""
