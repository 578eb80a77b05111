"""From prompts to token ids, and what a vocabulary allows. Importing it does not load torch."""
