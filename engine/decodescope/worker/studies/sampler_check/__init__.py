"""Draws from a sampler, for the check of its distribution and its random numbers."""
