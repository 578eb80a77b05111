"""What a run is: its settings, and the files that they come from."""
