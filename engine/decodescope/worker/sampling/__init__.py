"""From logits to a token: the samplers, and the strategies under a grammar."""
