"""A copy of the probe to which one private name of another library has gone.

The library itself still needs the name, and many belong to types written in C. So the copy asks
for another name in its place, which fails just as it would after a rename upstream.
"""

import re
import shutil
from pathlib import Path

PROBE = Path(__file__).parents[1] / "ulpscope"


def probe_without(name, folder):
    """Returns the folder to put first on `sys.path` or PYTHONPATH."""
    copy = shutil.copytree(PROBE, folder / "ulpscope")
    # An attribute of anything but the probe's own objects, a string, or an import.
    use = re.compile(rf"""((?<!\bself)(?<!\bcls)\.|[:"']|import (?:\w+, )*){name}\b""")
    renamed = 0
    for file in copy.rglob("*.py"):
        source, count = use.subn(rf"\1{name}_gone", file.read_text(encoding="utf-8"))
        if count:
            file.write_text(source, encoding="utf-8")
            renamed += count
    assert renamed, f"the probe does not use {name}"
    return folder
