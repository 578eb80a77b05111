"""A grammar as a tree of rules: read from GBNF or Lark, matched, walked and rewritten."""
