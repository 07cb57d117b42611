"""The fingerprints of the weights at each save, kept for whichever process resumes from it.

A save is recognised by its values and not by its path, since checkpoints get renamed, copied and
converted, and since the file that was saved may have held something else.
"""

import contextlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path

from ..observe.fingerprint import Fingerprint, difference

_KEPT = 32  # for each rank


@dataclass
class Save:
    step: int
    weights: dict[str, Fingerprint]
    state: dict[str, Fingerprint]


class SavedFingerprints:
    def __init__(self, folder: Path, process: str) -> None:
        self._folder = folder
        self._process = process

    def add(self, rank: int, save: Save) -> None:
        with contextlib.suppress(OSError):
            folder = self._folder / str(rank)
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"{self._process}.tmp"
            draft.write_text(json.dumps(vars(save)))
            draft.replace(folder / f"{save.step}-{self._process}.json")
            for old in self._newest_first(rank)[_KEPT:]:
                old.unlink()

    def source_of(self, rank: int, weights: dict[str, Fingerprint]) -> Save | None:
        """Returns the save that half or more of these weights come from, unchanged or rounded."""
        best, most = None, ((len(weights) - 1) // 2, len(weights))
        # Replicas leave the saving to rank 0.
        for path in [path for saver in {rank: 0, 0: 0} for path in self._newest_first(saver)]:
            with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, struct.error):
                save = Save(**json.loads(path.read_bytes()))
                shared = weights.keys() & save.weights.keys()
                found = [difference(weights[name], save.weights[name]) for name in shared]
                score = (len(found) - found.count("other"), found.count(None))
                if score > most:
                    best, most = save, score
                if score[1] == len(weights):
                    break
        return best

    def _newest_first(self, rank: int) -> list[Path]:
        try:
            files = (self._folder / str(rank)).glob("*.json")
            return sorted(files, key=lambda path: -path.stat().st_mtime_ns)
        except OSError:
            return []
