"""Finds and runs models. `runtime.py` is what the decode loop needs of one."""
