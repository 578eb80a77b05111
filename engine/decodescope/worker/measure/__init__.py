"""What is recorded of each step: the probe, and the rows that are sent on."""
