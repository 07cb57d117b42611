"""Hashes the run's source files, so that an editor can tell when its own copies differ."""

import hashlib
import os
import sys
import time

from ..core.log import Json
from ..isolation.native import attributes_of
from ..link.refusal import Refusal
from ..observe.source import Owner, owner_of
from ..step.context import Context
from .forward_lines import forward_code
from .names import all_layers

_MAX_FILES = 512
_MAX_FILE_BYTES = 2 << 20
_KEPT_BYTES = 4 << 20  # of text, for an editor that has no copy


class Sources:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seen: set[str] = set()
        self._texts: dict[str, bytes] = {}
        self._since = time.time()

    def record(self) -> None:
        """Logs the hashes of files not yet seen: the layers' sources and the user's modules."""
        codes = (forward_code(layer) for layer in all_layers(self._context.models))
        files = [code.co_filename for code in codes if code]
        wanted = [file for file in files if owner_of(file) != Owner.PLUMBING]
        for module in [sys.modules.get("__main__"), *list(sys.modules.values())]:
            # Not `getattr`, which would make a lazy module import itself.
            file = attributes_of(module).get("__file__")
            if isinstance(file, str) and file.endswith(".py") and owner_of(file) == Owner.USER:
                wanted.append(file)
        new = [file for file in dict.fromkeys(wanted) if file not in self._seen]
        new = new[: _MAX_FILES - len(self._seen)]
        self._seen.update(new)
        if entries := [entry for file in new if (entry := self._entry(file))]:
            self._context.log.emit("sources", files=entries)

    def read(self, file: str) -> Json:
        if file not in self._texts:
            raise Refusal("unknown-source", f"The trainer has kept no copy of {file}.")
        return {"text": self._texts[file].decode(errors="replace")}

    def _entry(self, file: str) -> Json | None:
        try:
            status = os.stat(file)
            if status.st_size > _MAX_FILE_BYTES:
                return None
            # It may no longer be what was imported. A time in the future is a skewed clock.
            if self._since < status.st_mtime <= time.time():
                return {"file": file}
            with open(file, "rb") as source:
                text = source.read().replace(b"\r\n", b"\n")
        except OSError:
            return None
        if sum(map(len, self._texts.values())) + len(text) <= _KEPT_BYTES:
            self._texts[file] = text
        return {"file": file, "sha256": hashlib.sha256(text).hexdigest()}
