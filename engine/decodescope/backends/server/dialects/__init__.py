"""How each server is asked, and how it answers. `dialect.py` is the interface."""
