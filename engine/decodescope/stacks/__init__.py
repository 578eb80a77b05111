"""The stacks that people serve models with: what each does, and what each calls it."""
