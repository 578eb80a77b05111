"""The clock, the probe and the recorder."""
