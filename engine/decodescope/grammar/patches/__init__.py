"""Changes to a schema or a grammar that mend an output, and so change its language."""
