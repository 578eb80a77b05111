"""From the counts of a sampler's draws to a verdict and its likely cause."""
