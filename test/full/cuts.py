"""Keeps a copy of a save at each moment that it could have been cut short, and records whether its
library resumes from each copy exactly as if the run had gone on."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException


def is_first_rank():
    return not dist.is_initialized() or dist.get_rank() == 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def contents(folder):
    return {str(it.relative_to(folder)): it.stat().st_size for it in Path(folder).rglob("*")}


@contextlib.contextmanager
def cutting(case, folder):
    """Copies `folder` to cuts/CASE/N/ whenever it has changed, while the block saves into it."""
    folder, seen = Path(folder), []

    def look():
        # Another rank may rename a file meanwhile.
        with contextlib.suppress(FileNotFoundError, shutil.Error):
            now = contents(folder) if folder.exists() else None
            if now is not None and now not in seen:
                seen.append(now)
                shutil.copytree(folder, Path("cuts", case, str(len(seen)), folder.name))

    def on_return(frame, event, _):
        name = frame.f_code.co_name
        if event == "return" and any(it in name for it in ("save", "write", "dump", "dir")):
            look()

    if is_first_rank():
        sys.setprofile(on_return)
    try:
        yield
    finally:
        sys.setprofile(None)
    barrier()
    if is_first_rank():
        shutil.copytree(folder, Path("cuts", case, "finished", folder.name))
        for file in [it for it in folder.rglob("*") if it.is_file()]:
            name = file.relative_to(folder)
            copy = Path("cuts", case, "without " + " ".join(name.parts), folder.name)
            shutil.copytree(folder, copy)
            (copy / name).unlink()
    barrier()


def judge(case, resumes):
    """Writes cuts/CASE.json: for each copy, what `resumes` says of it. An error is a no."""
    answers = {}
    for copy in sorted(Path("cuts", case).glob("*/*")):
        try:
            answer = bool(resumes(str(copy)))
        except (Exception, CheckpointException):
            answer = False
        if dist.is_initialized():
            every = [None] * dist.get_world_size()
            dist.all_gather_object(every, answer)
            answer = all(every)
        answers[copy.parent.name] = answer
    if is_first_rank():
        Path("cuts", f"{case}.json").write_text(json.dumps(answers))


def same(first, second):
    """Whether two lists of tensors are equal bit for bit."""
    return all(a.equal(b) for a, b in zip(first, second, strict=True))
