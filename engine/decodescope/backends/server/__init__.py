"""The back end that sends its requests to the user's own server. Start at `server.py`."""
