"""What several commands use: options, progress and printing."""
