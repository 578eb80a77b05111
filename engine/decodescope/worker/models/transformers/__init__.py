"""Loads transformers models, and runs them eagerly or over a static cache."""
