"""Listeners that look for faults: NaN and Inf on every step, and silent faults on audited ones."""
