"""Runs the user's Python a second time, and leaves the process as it was.

Before a function runs, `reach` finds what it could change, and `journal` saves that. What cannot be
saved and restored, such as a file or a generator, ends the replay before it is touched. Nothing
here imports torch: `replay/sandbox.py` adds what concerns tensors.
"""
