"""Rewrites of a GBNF that keep its language. Which of them pay is measured elsewhere."""
