"""The grammar engines, timed on the same tokens with no model."""
