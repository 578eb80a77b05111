"""Reads the sets of prompts that users bring."""
