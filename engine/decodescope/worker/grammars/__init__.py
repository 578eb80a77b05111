"""Grammar engines, and the checks that make a grammar mean the same on each."""
