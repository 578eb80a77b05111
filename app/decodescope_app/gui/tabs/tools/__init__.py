"""The tabs that show a result of their own, each named after its kind of result."""
