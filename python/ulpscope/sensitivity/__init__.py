"""Measures what a float8 recipe does to a live model's loss and gradients."""
