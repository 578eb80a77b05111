"""The back end that decodes in an engine process of our own, here or over ssh."""
