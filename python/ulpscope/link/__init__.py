"""Writes the run record and serves the editor's socket. Nothing here imports torch."""
