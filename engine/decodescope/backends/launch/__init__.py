"""Starts a server from the user's command, here or over ssh, and sees that it ends with us."""
