"""Record, store and analyse LLM decoding. Nothing here needs Qt."""

__version__ = "0.1.0"
