"""Settings that come from outside the form: dropped files, run files and pasted text."""
