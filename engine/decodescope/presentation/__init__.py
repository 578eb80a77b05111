"""A session's sentences and tables, shared by the terminal, the window and the reports."""
