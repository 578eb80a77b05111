"""The groups of settings that a run is made of, one file each."""
