"""The ways of running a transformers model, from eagerly to in CUDA graphs."""
