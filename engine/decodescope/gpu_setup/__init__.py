"""The machine's GPUs, and the software that fits them. Standard library only, for `make`."""
