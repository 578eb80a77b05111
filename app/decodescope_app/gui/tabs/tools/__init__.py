"""The tabs that show a result of their own, and not the session."""
