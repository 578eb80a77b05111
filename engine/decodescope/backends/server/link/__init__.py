"""HTTP, in a small process of its own that stamps what arrives. It knows nothing of LLMs."""
