"""Detects spikes in the loss and the gradient norm, finds their causes, and follows the outcome."""
