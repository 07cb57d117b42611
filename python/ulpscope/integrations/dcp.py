"""Follows saves and loads of torch's distributed checkpoints."""

from collections import deque
from typing import Any

from ..checkpoints.log import LOG
from ..core.patching import Call, argument
from ..step.listener import Listener
from .saving import Saving

_DCP = "torch.distributed.checkpoint"


class DistributedCheckpoints(Saving):
    part = f"following {_DCP}"

    def install(self) -> None:
        # The steps of saves that other threads have yet to finish, oldest first.
        self._in_flight: deque[int] = deque(maxlen=8)
        self.patch_later(f"{_DCP}.state_dict_saver", "async_save", self._save_in_background)
        self.patch_later(f"{_DCP}.state_dict_saver", "_save_state_dict", self._save)
        self.patch_later(f"{_DCP}.state_dict_loader", "_load_state_dict", self._load)
        self.patch_later(f"{_DCP}.filesystem", "FileSystemWriter.finish", self._finish)

    def _save_in_background(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self._in_flight.append(self.begin_save())
        with self.checkpoint_phase():
            self.tell(Listener.saved, None)  # Now, since training goes on while files are written.
            return original(*args, **kwargs)

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        is_background = self._in_flight and not self.guard.is_open()
        step = self._in_flight.popleft() if is_background else self.begin_save()
        with self.checkpoint_phase():
            result = original(*args, **kwargs)
            self.end_save(getattr(argument(args, kwargs, 1, "storage_writer"), "path", None), step)
        return result

    def _finish(self, original: Call, writer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(writer, *args, **kwargs)
        self.announce("save", getattr(writer, "path", None))
        return result

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        with self.checkpoint_phase():
            result = original(*args, **kwargs)
        folder = getattr(argument(args, kwargs, 1, "storage_reader"), "path", None)
        content = args[0] if args else kwargs.get("state_dict")
        self.guard.run(LOG, self.probe.checkpoints.file_loaded, folder, content)
        return result
