"""Views of a session. Each has `show_frame(frame)`, which is all that it needs to draw."""
