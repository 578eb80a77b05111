"""Gives every millisecond of a request an owner."""
