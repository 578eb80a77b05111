"""What the window shows before it has a run: the choice of what to profile, and the wait."""
