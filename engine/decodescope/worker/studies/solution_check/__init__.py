"""Loads a flashinfer-bench solution, verifies it and times it."""
