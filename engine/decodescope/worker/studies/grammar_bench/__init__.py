"""Feeds the same tokens through each grammar engine, with no model."""
