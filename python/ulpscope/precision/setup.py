"""Records what a script rounds before its first model call, such as tables and data sets.

Those operations go in front of each profile's tape, for as long as their results are unchanged.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..core.patching import on_undo
from ..core.torch_internals import FUNCTION_MODES, MODULES, VIEWS, is_in_transform
from ..observe.measure import unseen
from ..observe.uncompiled import UncompiledWatch
from ..step.context import Context
from ..step.guard import Guard
from ..step.listener import Listener
from . import calls
from .calls import Call, Finisher, is_plain, tensors_of
from .places import Places
from .plan import needed
from .recorder import Recorder
from .store import Store
from .tape import Op, Value
from .uninitialized import Uninitialized

_MAX_CALLS = 50_000
_MAX_RECORDED_CALLS = 4000  # each costs ten times as much as a small operation
_MAX_OPERATIONS = 1000
_MAX_ELEMENTS = 1 << 20  # of one tensor
_MAX_BYTES = 32 << 20  # of all the leaves, which go to a temporary file


class Setup(Listener):
    part = "following the script's setup"

    def __init__(self, context: Context, guard: Guard, uninitialized: Uninitialized) -> None:
        super().__init__(context)
        self._guard = guard
        self._uninitialized = uninitialized
        self._store = Store()
        self._recorder = Recorder(self._store, Places(context.models.label), _MAX_OPERATIONS)
        self._is_recording = True
        self._calls = self._recorded_calls = 0
        self._operations: list[Op] = []
        # By storage: its values, and a checksum of it.
        self._results: weakref.WeakKeyDictionary[Any, tuple[list[Value], int]]
        self._results = weakref.WeakKeyDictionary()
        self._watch = UncompiledWatch(self._operation)
        is_possible = not (FUNCTION_MODES.missing or MODULES.missing or VIEWS.missing)
        self.is_active = is_possible and bool(context.options.audits or context.options.profile_at)
        if self.is_active:
            guard.on_fork(self._watch.stop)
            on_undo(self._watch.stop)
            self._watch.start()
            uninitialized.setup_begins()

    def model_called(self) -> None:
        self._end()

    def backward_begins(self) -> None:
        self._end()

    def before_numbering(self) -> None:
        self._end()

    def training_ends(self, failed: bool) -> None:
        self._watch.stop()

    def unchanged(self, weights: Iterable[Tensor]) -> tuple[list[Op], dict[Any, list[Value]]]:
        """The operations whose results are still as they made them, and those by storage."""
        if self._results:
            for weight in filter(is_plain, weights):
                self._results.pop(weight.untyped_storage(), None)
        for storage, (_, checksum) in list(self._results.items()):
            if _checksum(storage) != checksum:
                del self._results[storage]
        results = {storage: values for storage, (values, _) in self._results.items()}
        entries = needed([*self._operations], [it for each in results.values() for it in each])
        self._operations = [entry for entry in entries if isinstance(entry, Op)]
        return self._operations, results

    def _end(self) -> None:
        self._uninitialized.setup_ends(saw_all=self._watch.is_on)
        self._watch.stop()
        self.is_active = False
        if self._is_recording:
            self._keep_results()

    def _keep_results(self) -> None:
        self._is_recording = False
        self._operations = [it for it in self._recorder.tape.entries if isinstance(it, Op)]
        with unseen():
            for storage, values in self._recorder.values.computed():
                if 0 < storage.nbytes() <= 4 * _MAX_ELEMENTS:
                    self._results[storage] = values, _checksum(storage)
        self._recorder.tape.entries.clear()
        self._recorder.values.clear()
        self._store.start_file()  # The last one is closed once nothing in it is needed.

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            self._watch.stop_from_hook()
        if not (self._is_recording or self._uninitialized.needs(name)):
            return None
        if name in calls.QUERIES or self._guard.is_busy or is_in_transform():
            return None
        call = Call(self._watch.function, name, args, kwargs)
        finishers = [
            self._attempt(hear, call) for hear in (self._uninitialized.operation, self._before)
        ]

        def finish(result: object) -> None:
            for finisher in filter(None, finishers):
                self._attempt(finisher, result)

        return finish

    def _before(self, call: Call) -> Finisher | None:
        if not self._is_recording or call.raw_name == "backward":
            return None
        recorder = self._recorder
        is_full = len(recorder.tape.entries) >= _MAX_OPERATIONS - 1
        is_full |= self._recorded_calls >= _MAX_RECORDED_CALLS
        if is_full or self._store.written_bytes > _MAX_BYTES:
            self._keep_results()
            return None
        tensors = tensors_of((call.args, call.kwargs))
        if not calls.writes_lists(call) and all(map(_is_small_constant, tensors)):
            self._recorded_calls += 1
            return recorder.before(call)
        for tensor in filter(
            is_plain, tensors if calls.writes_lists(call) else tensors_of(call.target)
        ):
            recorder.values.forget(tensor)
        return None

    def _attempt(self, work: Any, argument: object) -> Any:
        try:
            with unseen():
                return work(argument)
        except Exception:  # The tape has a hole, so none of it is used.
            self._is_recording = False
            self._watch.stop_from_hook()
            return None


def _is_small_constant(tensor: Tensor) -> bool:
    if isinstance(tensor, Parameter) or tensor.requires_grad or not is_plain(tensor):
        return False
    return tensor.untyped_storage().nbytes() <= _MAX_ELEMENTS * tensor.element_size()


def _checksum(storage: Any) -> int:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    pieces = (
        piece.cpu().tolist() if len(piece) < 8 else _sums(piece) for piece in data.split(1 << 16)
    )
    return hash(tuple(map(tuple, pieces)))


def _sums(data: Tensor) -> list[int]:
    words = data[: len(data) // 4 * 4].view(torch.int32).long()
    positions = torch.arange(1, len(words) + 1, device=data.device)
    return [int((words * positions).sum()), *data[-3:].tolist()]
