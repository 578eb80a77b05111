"""Drafters, and the rules that accept their drafts."""
