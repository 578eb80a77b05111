"""What is known of samplers without a model: their stages, and the float64 reference."""
