"""The engine's side of each study."""
