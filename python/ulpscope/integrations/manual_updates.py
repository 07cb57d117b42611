"""Follows a script that writes its weights itself, or with a class that is no torch optimizer."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..core.gaps import STEPS
from ..core.torch_internals import has_compiled, version_of
from ..observe.measure import unseen
from ..observe.nested import floats_in
from ..observe.operations import OperationWatch, is_in_place
from ..observe.optimizers import train_any
from ..observe.shards import local_shard
from ..observe.vitals import UpdateAccount
from ..replay.provenance import storage_of
from ..step.step import BY_SCRIPT, Update
from .integration import Integration, Probe

_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}
# Where an optimizer exists, one write proves little: SAM moves the weights between two passes.
_WRITES_BESIDE_AN_OPTIMIZER = 3


class ManualUpdate(Optimizer):
    """Stands for the script's own update wherever the probe needs an optimizer. It never steps."""

    def __init__(self, models: list[Module]) -> None:
        # `Optimizer.__init__` would import the compiler, and keep the weights alive.
        self._models = [weakref.ref(model) for model in models]
        self.state, self.defaults = defaultdict(dict), {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        models = (model for it in self._models if (model := it()) is not None)
        weights = {id(it): it for model in models for it in model.parameters() if it.requires_grad}
        return [{"params": list(weights.values())}]


class ManualUpdates(Integration):
    """Takes the first write to a weight after a backward pass as the start of the update.

    Compiled code hides that write. Once it has, the update is expected after as many backward
    passes as came before the last one.
    """

    part = "following updates without an optimizer"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._watch = OperationWatch(self._operation, sees_attributes=True)
        self._stand_ins: dict[tuple[int, ...], ManualUpdate] = {}  # by the ids of their models
        # Of the weights that await an update, each with the id of its model.
        self._storages: dict[int, int] | None = None
        self._weight: tuple[weakref.ref[Tensor], int | None] | None = None  # and its version
        self._passes = self._hidden_writes = 0
        self._passes_per_update: int | None = None
        # Beside an optimizer: whether a write was seen since the last pass, and is the update.
        self._saw_write = self._is_by_hand = False
        self._written_first: weakref.WeakSet[Module] = weakref.WeakSet()  # in some update
        self._account: Callable[[], UpdateAccount | None] | None = None
        self.guard.on_fork(self._watch.stop)

    def model_called(self) -> None:
        if self._watch.is_installed:
            self._watch.stop()
        self.steps.after_update()

    def save_begins(self) -> None:
        if self.is_active and self.context.step.is_over:
            self.model_called()

    def training_ends(self, failed: bool) -> None:
        if self.is_active:
            self.model_called()

    def backward_begins(self) -> None:
        self.model_called()
        last, self._weight = self._weight, None
        is_seen, self._saw_write = self._saw_write, False
        weight = last[0]() if last else None
        if not (is_seen or (last and weight is not None and version_of(weight) != last[1])):
            return
        skips, has_optimizer = self.steps.skips, bool(self.optimizers())
        if has_optimizer and not (skips.is_zeroed_by_optimizer or has_compiled()):
            return  # It is an inner loop, as in first-order MAML, and the optimizer's step follows.
        passes, self._passes = self._passes, 0
        self._hidden_writes += 1
        if self._hidden_writes < (_WRITES_BESIDE_AN_OPTIMIZER if has_optimizer else 1):
            return
        missed, self._hidden_writes = self._hidden_writes, 0
        if is_seen:
            missed, self._is_by_hand = max(missed, skips.discards), True
            cause = "The script writes the weights itself, and does not step its optimizer."
        else:
            self._passes_per_update = passes
            cause = (
                "The weights are written by compiled code, so the step's check comes at the end "
                "of its last backward pass."
            )
        message = f"{cause} The {missed} step{'s' * (missed > 1)} that showed this had no check."
        self.context.gaps.report("compiled updates", message, unwatched=True)
        self.steps.pass_over(missed)

    def backward_ended(self) -> None:
        if not (weights := self.steps.backward.pending.weights):
            return
        self._passes += 1
        self._weight = weakref.ref(weights[0]), version_of(weights[0])
        if self._passes == self._passes_per_update:
            self._begin_update()
        elif not self._passes_per_update:
            may_be_idle = self.steps.skips.is_zeroed_by_optimizer and not has_compiled()
            if self._is_by_hand or may_be_idle or not self.optimizers():
                self._storages = None
                self._watch.start()

    def await_write(self, account: Callable[[], UpdateAccount | None]) -> None:
        """Looks for the update after a pass whose gradients are not in the weights' `grad`."""
        self._account, self._storages, self.is_active = account, None, True
        self._watch.start()

    def before_update(self, update: Update) -> None:
        self._watch.stop()
        self._account = None
        self._weight, self._passes, self._hidden_writes = None, 0, 0
        self.is_active = update.made_by == BY_SCRIPT

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name == "__set__":
            is_write = getattr(self._watch.function.__self__, "__name__", None) == "data"
        else:
            is_write = is_in_place(name, kwargs) and name not in _KEEP_VALUES
        if is_write:
            self.guard.run(STEPS, self._written, kwargs.get("out", args[:1]))

    def _written(self, targets: object) -> None:
        with unseen():
            if self._storages is None:
                weights = ((it, id(model)) for model in self._models() for it in model.parameters())
                self._storages = {_storage(it): model for it, model in weights if it.requires_grad}
            written = {self._storages.get(it) for it in map(_storage, floats_in(targets)) if it}
        if (model := next((it for it in self._models() if id(it) in written), None)) is None:
            return
        if self._is_by_hand or self._account or not self.optimizers():
            self._begin_update(model)
        else:
            self._saw_write = True
            self._watch.stop()

    def _begin_update(self, first: Module | None = None) -> None:
        """`first` is the model that is about to be written."""
        self._watch.stop()
        models = self._models()
        if first is not None:
            # A GAN's generator sends gradients through a model that has updates of its own.
            models = [it for it in models if it is first or it not in self._written_first]
            self._written_first.add(first)
        own = [it for it in self.optimizers() if any(train_any([it], model) for model in models)]
        key = tuple(map(id, models))
        if not own and key not in self._stand_ins:
            self._stand_ins[key] = ManualUpdate(models)
        optimizer = own[0] if own else self._stand_ins[key]
        account = self._account() if self._account else None
        self.steps.before_update(optimizer, self.steps.backward.scaler, account, made_by=BY_SCRIPT)

    def _models(self) -> list[Module]:
        return self.context.step.trace.trained_models()

    def optimizers(self) -> list[Optimizer]:
        """Lists the script's own."""
        return [it for it in self.context.optimizers.built() if not isinstance(it, ManualUpdate)]


def _storage(tensor: Tensor) -> int:
    storage = storage_of(local_shard(tensor))
    return 0 if storage is None else storage.data_ptr()
