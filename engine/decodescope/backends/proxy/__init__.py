"""Records an application's own requests, from between it and its server."""
