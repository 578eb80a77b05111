"""Questions that one run does not answer, one folder each."""
