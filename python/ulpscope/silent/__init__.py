"""Faults that never show a NaN, one to a file. `checks.py` lists them."""
