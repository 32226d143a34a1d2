"""Strategies. Each is frozen settings with a `solve` method, written against the public `Run` alone."""
