"""Finds where a NaN or Inf began, and says why."""
