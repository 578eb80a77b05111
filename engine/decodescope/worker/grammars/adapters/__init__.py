"""One small adapter for each grammar engine, and what only that engine needs."""
