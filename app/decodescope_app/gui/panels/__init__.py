"""Views of a session or a result. Most need only `show_frame(frame)` to draw."""
