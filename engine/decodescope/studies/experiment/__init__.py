"""Compares set-ups: two sessions as they were recorded, or variants that take turns."""
