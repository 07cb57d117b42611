"""Loads `_ulpscope_startup`, and then the `sitecustomize` that this file hides.

`--exec` puts this folder on PYTHONPATH, so every Python below the command runs this file.
"""

import os
import sys

try:
    __import__("_ulpscope_startup")
finally:
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# If there is no other, this raises the ImportError that `site` expects and ignores.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
