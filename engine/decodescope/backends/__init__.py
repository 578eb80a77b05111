"""What runs a spec and yields its records. `backend.py` is the interface."""
