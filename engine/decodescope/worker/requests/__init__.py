"""The requests that are being decoded: when they arrive, and where each stands."""
