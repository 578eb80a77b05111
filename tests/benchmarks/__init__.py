"""Speed targets, each a ratio taken in one run. `make benchmark` prints the table."""
