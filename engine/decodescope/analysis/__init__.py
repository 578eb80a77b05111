"""Functions from a session to figures. What is undefined is None, or NaN in an array."""
