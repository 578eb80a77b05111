"""What is known of grammars without an engine: formats, syntax and the GBNF tree."""
