"""Follows each training step, holds what is known of it, and notifies the listeners."""
