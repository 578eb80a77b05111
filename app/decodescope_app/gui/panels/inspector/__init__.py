"""The selected token."""
