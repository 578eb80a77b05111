"""What the grammar and the sampler did at each token."""
