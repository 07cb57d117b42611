"""Runs a model call again, traces it, and walks back from a bad value to its origin."""
