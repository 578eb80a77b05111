"""The saved sessions and results: their list, their names and notes, and deleting them."""
