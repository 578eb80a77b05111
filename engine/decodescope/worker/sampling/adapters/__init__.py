"""Other libraries' samplers and the user's own, each made callable as ours is."""
