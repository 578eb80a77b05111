"""Tables of text, short and long."""
