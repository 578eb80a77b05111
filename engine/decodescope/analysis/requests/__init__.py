"""What each request waited for and put out."""
