"""Checks a server's sampler from outside, through its completions and logprobs."""
