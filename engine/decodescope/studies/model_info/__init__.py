"""What a model's files say, and the prompts that it would get."""
