"""Looks at a live trainer without changing what it computes."""
