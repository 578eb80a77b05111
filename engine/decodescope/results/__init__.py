"""The kinds of result that are saved, reported and exported. `kind.py` is the interface."""
