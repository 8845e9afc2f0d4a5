"""One tuning, from a request to a stored recommendation."""
