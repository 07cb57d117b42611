"""Attaches the probe to torch and to the frameworks around it, with a file for each.

Hooks are global, so a model that is pickled or copied carries no trace of the probe.
"""
