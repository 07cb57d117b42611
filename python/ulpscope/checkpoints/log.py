"""The log of what the script saves and loads.

Most loads are not resumes: they bring a teacher, pretrained weights, or the best model for a last
evaluation. The script may also correct a load on its next line. So loads are only logged here, and
the other files of this package check them when training continues.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..core.budget import TimeBudget
from ..core.clock import now
from ..core.frames import Stack
from ..core.log import Json
from ..link.folder import RunFolder
from ..observe.fingerprint import fingerprints
from ..observe.measure import pieces_of, unseen, values_of
from ..observe.optimizers import train_any
from ..observe.source import script_stack
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update
from . import counters
from .file_events import FileEvents, is_in_dataset
from .saved_fingerprints import SavedFingerprints
from .saved_steps import SavedSteps, identify

LOG = "watching saves and resumes"
_MAX_ENTRIES = 64  # of each kind
_MAX_TAGGED_TENSORS = 20_000


@dataclass
class File:
    """A checkpoint that was read."""

    path: str | None
    stack: Stack = ()
    saved_at: int | None = None  # The step, which is known if this run saved the file.
    is_own: bool = False  # This very process saved it.
    stated_step: int | None = None
    is_exact: bool = False  # The stated step is known to count as the probe does.
    has_optimizer: bool = False
    has_optimizer_state: bool = False
    loss_scale: float | None = None
    # For each state dict in it: the first values of a few of its tensors, with their shapes.
    samples: list[list[tuple[torch.Size, Tensor]]] = field(default_factory=list)
    is_taken: bool = False  # A module has been loaded from it.


@dataclass
class WeightLoad:
    module: weakref.ref[Module]
    file: File | None
    stack: Stack


@dataclass
class OptimizerLoad:
    optimizer: weakref.ref[Optimizer]
    file: File | None
    stack: Stack
    updates: int | None  # as the state counts them
    # Of each parameter's state, in the optimizer's order. It is empty if no state was loaded.
    dtypes: list[dict[str, torch.dtype]]


class Loads:
    """Everything that has been loaded since the last update."""

    def __init__(self) -> None:
        self.files: deque[File] = deque(maxlen=_MAX_ENTRIES)
        self.weights: deque[WeightLoad] = deque(maxlen=_MAX_ENTRIES)
        self.optimizers: deque[OptimizerLoad] = deque(maxlen=_MAX_ENTRIES)
        self.heal: Json | None = None
        self.restore: Json | None = None  # the `restore` event emitted for these loads
        self.time = 0.0  # of the latest load
        self.stack: Stack = ()  # of the load that mattered most, if any reached the trained model
        # Each of these is by parameter.
        self.arrived = WeakIdKeyDictionary()  # its fingerprint just after the load, or None
        self.dtypes = WeakIdKeyDictionary()  # the dtype that it was loaded from
        self.missing = WeakIdKeyDictionary()  # its module was loaded, but had no value for it

    @property
    def has_optimizer_state(self) -> bool:
        return any(load.dtypes for load in self.optimizers)

    def state_of(self, optimizer: Optimizer) -> OptimizerLoad | None:
        with_state = (load for load in reversed(self.optimizers) if load.dtypes)
        return next((load for load in with_state if load.optimizer() is optimizer), None)


class CheckpointLog(Listener):
    part = LOG

    def __init__(self, context: Context, folder: RunFolder) -> None:
        super().__init__(context)
        self.events = FileEvents(context)
        self.saved_steps = SavedSteps(folder.path, context.identity)
        self.saved_fingerprints = SavedFingerprints(folder.fingerprints, folder.process)
        self.readers: list[LogReader] = []
        self.loads: Loads | None = None
        # The loads that an optimizer's next update follows. Another optimizer may step first.
        self.loads_of: weakref.WeakKeyDictionary[Optimizer, Loads] = weakref.WeakKeyDictionary()
        self.casts = WeakIdKeyDictionary()  # by parameter: the stack that last changed its dtype
        # Scalers that have been loaded or used, so that their scale is not the initial one.
        self.settled_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_scale: float | None = None
        # A script may load on every step. The first load is always fingerprinted.
        self.budget = TimeBudget(up_front=5.0, share=0.002)
        self._file_of = WeakIdKeyDictionary()  # by tensor

    def file_loaded(self, source: object, content: object) -> None:
        if is_in_dataset():
            return
        identity = identify(source)
        path, parts = identity.path if identity else None, list(counters.parts_of(content))
        file = File(path, script_stack())
        if identity:
            file.saved_at = self.saved_steps.step_of(identity)
            file.is_own = self.saved_steps.is_own(identity)
        file.stated_step, file.is_exact = counters.stated_step(content, path)
        for part in parts:
            floats = [it for it in part.values() if isinstance(it, Tensor) and it.dim()]
            if floats and len(file.samples) < _MAX_ENTRIES:
                chosen = floats[:: len(floats) // 4 + 1]
                file.samples.append([(it.shape, _first_values(it)) for it in chosen])
            file.has_optimizer |= "param_groups" in part
            file.has_optimizer_state |= "param_groups" in part and bool(part.get("state"))
            if "_growth_tracker" in part and "scale" in part:
                file.loss_scale = file.loss_scale or float(part["scale"])
        tensors = (value for part in parts for value in part.values() if isinstance(value, Tensor))
        for tensor in itertools.islice(tensors, _MAX_TAGGED_TENSORS):
            self._file_of[tensor] = file
        self._entry().files.append(file)

    def weights_loaded(self, module: Module, state: Mapping[str, Any], missing: list[str]) -> None:
        loads, stack = self._entry(), script_stack()
        tensors = (value for value in state.values() if isinstance(value, Tensor))
        file = next(filter(None, map(self._file_of.get, tensors)), None)
        if file is None and loads.files and _may_come_from(state, loads.files[-1]):
            file = loads.files[-1]  # Its tensors were cast or copied on the way.
        if file:
            file.is_taken = True
        loads.weights.append(WeightLoad(weakref.ref(module), file, stack))

        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if isinstance(given := state.get(name), Tensor):
                loads.dtypes[parameter] = given.dtype
        optimizers = self.context.optimizers
        if optimizers.has_stepped and not train_any(optimizers.built(), module):
            return  # It is a target network, or an average.
        for name in parameters.keys() & missing:
            loads.missing[parameters.pop(name)] = True
        supplied = {id(p): p for p in parameters.values() if p.requires_grad and not is_lazy(p)}
        with self.budget.charged():
            found = fingerprints(supplied if self.budget.has_room else {})
        for key, parameter in supplied.items():
            loads.arrived[parameter], loads.stack = found.get(key), stack

    def state_loaded(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        loads, state = self._entry(), saved.get("state")
        holders = [file for file in loads.files if file.has_optimizer]
        file = holders[-1] if holders and (state or not holders[-1].has_optimizer_state) else None
        updates = counters.updates_in(saved)
        load = OptimizerLoad(weakref.ref(optimizer), file, script_stack(), updates, [])
        loads.optimizers.append(load)
        if state:  # Accelerate, for one, loads an empty state only to move it.
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            load.dtypes = [float_dtypes(state.get(key)) for key in keys]
            loads.stack, self.loads_of[optimizer] = loads.stack or load.stack, loads
            self.context.audits.refill()
            self.context.listeners.tell(Listener.optimizer_loaded, optimizer)

    def cast(self, model: Module, dtypes_before: dict[int, torch.dtype]) -> None:
        changed = [it for it in model.parameters() if dtypes_before.get(id(it)) != it.dtype]
        self.casts.update(zip(changed, itertools.repeat(script_stack() if changed else ())))

    def healed(self, step: int, basis: str, peer: str | None) -> None:
        self._entry().heal = {"source": "peer", "step": step, "basis": basis, "peer": peer}

    def resumed_from(self) -> object:
        """Returns the path of the checkpoint that the coming update goes on from, or None."""
        return self.loads.restore.get("path") if self.loads and self.loads.restore else None

    def take_loads(self, loads: Loads) -> None:
        """Takes over what another run saw being loaded into this run's model."""
        self.loads = loads
        self._entry()

    def update_judged(self, update: Update) -> None:
        self.loads = None
        self.loads_of.pop(update.optimizer, None)
        if update.scaler and update.is_sound:
            self.settled_scalers.add(update.scaler)
            self.last_scale = update.vitals.loss_scale

    def _entry(self) -> Loads:
        self.loads = self.loads or Loads()
        self.loads.time = now()
        for reader in self.readers:
            reader.is_active = True
        return self.loads


class LogReader(Listener):
    """A listener that each load activates. It deactivates itself once it has nothing to judge."""

    def __init__(self, context: Context, log: CheckpointLog) -> None:
        super().__init__(context)
        self._log = log
        log.readers.append(self)


def _first_values(tensor: Tensor) -> Tensor:
    with unseen():
        values = values_of(tensor, widens=False)
        if values is None:
            return torch.empty(0)
        return next(pieces_of(values)).flatten()[:16].to("cpu", copy=True)


def _may_come_from(state: Mapping[str, Any], file: File) -> bool:
    """Returns whether the state has the values of one of the file's state dicts, cast or not."""

    def has(shape: torch.Size, first: Tensor) -> bool:
        alike = (
            _first_values(it)
            for it in state.values()
            if isinstance(it, Tensor) and it.shape == shape
        )
        found = [it.float().equal(first.to(it.dtype).float()) for it in alike]
        return any(found) or not found  # A script may leave tensors out, or reshape them.

    matches = (all(has(*sample) for sample in samples) for samples in file.samples)
    return not file.is_taken and (not file.samples or any(matches))


def float_dtypes(state: object) -> dict[str, torch.dtype]:
    """Returns the dtypes in one parameter's optimizer state, without those of counters."""
    items = state.items() if isinstance(state, Mapping) else ()
    return {
        str(key): value.dtype
        for key, value in items
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim()
    }
