"""What only Ollama can tell of its models."""
