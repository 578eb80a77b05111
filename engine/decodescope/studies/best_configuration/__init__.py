"""Finds the configuration of a server that carries the most load."""
