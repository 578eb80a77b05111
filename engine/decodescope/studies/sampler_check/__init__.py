"""Whether a sampler draws from the right distribution. The draws themselves are the worker's."""
