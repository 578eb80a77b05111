"""Compiled passes over one row of logits on the host. numba keeps them on disk once compiled."""
