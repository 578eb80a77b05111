"""What the window is showing and doing, apart from how it is drawn."""
