"""A request's output, as tinted text."""
