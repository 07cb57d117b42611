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
    # An attribute of anything but the probe's own objects, a string, or an absolute import.
    use = re.compile(
        rf"""((?<!\bself)(?<!\bcls)\.|[:"']|from \w[\w.]* import (?:\w+, )*){name}\b"""
    )
    renamed = 0
    for file in copy.rglob("*.py"):
        source, count = use.subn(rf"\1{name}_gone", file.read_text(encoding="utf-8"))
        if count:
            file.write_text(source, encoding="utf-8")
            renamed += count
    assert renamed, f"the probe does not use {name}"
    return folder


def under(probe, script):
    """A script for `Trainer`, with no flags, that runs another under that copy of the probe."""
    return f"""
        import runpy, sys
        sys.path.insert(0, {str(probe)!r})
        sys.argv = ["ulpscope", "--dir", "run", {str(script)!r}]
        runpy.run_module("ulpscope", run_name="__main__")
    """


def declared_names():
    """The private names in the strings of torch_internals.py, and what is taken from each."""
    source = (PROBE / "core" / "torch_internals.py").read_text(encoding="utf-8")
    strings = " ".join(re.findall(r'"((?:torch[.:]|_)[\w.:]+)"', source))
    return sorted({*re.findall(r"\b_[a-z]\w+", strings), *re.findall(r":(\w+)\b(?!\.)", strings)})
