"""One call of a model by the script, with what it takes to make the same call again."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frames import Frame
from ..core.torch_internals import REPLAYS, next_node_number
from ..observe.measure import Reading, contents_of, on_gradient, unseen
from ..observe.models import LayerStates, is_compiled, unwrap
from ..observe.source import script_stack
from .ambient import CPU, RandomState, accelerators, autocast_state
from .attributes import Attributes
from .kept_inputs import Argument, Held, KeptInputs, may_keep
from .live_trace import LiveTrace
from .loss_tape import LossTape
from .provenance import Value, storage_of

_MAX_BUFFER_BYTES = 64 << 10  # running statistics and amax histories, not masks or position tables


class ModelCall:
    def __init__(
        self,
        module: Module,
        label: Frame,
        states: LayerStates,
        args: tuple[Any, ...],
        find: Callable[[Tensor], Value | None],
    ) -> None:
        self._module = weakref.ref(unwrap(module))
        self.is_wrapped = unwrap(module) is not module
        self.is_compiled = is_compiled(module)
        self._find = find
        self.label = label
        self.stack = script_stack()
        self._args = KeptInputs(args, find)
        self._kwargs = KeptInputs({}, find)

        # Of its outputs, by their position among the floating-point ones.
        self.gradients: dict[int, Tensor] = {}
        self.unkept_gradients: set[int] = set()  # for their size
        self.tape: LossTape | None = None  # with which a replay can make those again
        self.frozen_outputs: list[Reading] = []  # only of a call that gets no gradient
        self.had_backward = False
        self.gradient_after: Reading | None = None  # of one weight, once its backward had run
        self.live: LiveTrace | None = None  # if its operations were followed as it ran

        # What the last replay came to.
        self.failure: str | None = None  # why it could not be made
        self.error: str | None = None  # what the model raised, if that was why
        self.needs_force = False  # it could be made, but would leave a trace
        self.changes_state = False  # so the step may have run with other state than the replay
        self.changes_inputs = False
        self.can_spill = True

        tables = filter(None, map(attrgetter("_parameters"), states.layers))
        first = next((it for table in tables for it in table.values() if it is not None), None)
        self.is_frozen = first is not None and not first.requires_grad
        self.device = CPU if first is None else first.device
        inputs = [held.value.device for held in self._args.held if isinstance(held, Argument)]
        self.devices = accelerators([self.device, *inputs])
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = autocast_state(self.devices)
        self.random = RandomState(self.devices)
        self._layer_ids, self.modes = states.ids, states.modes
        self.buffers = _small_buffers(states) if states.buffers else {}
        self.attributes: Attributes = {}
        self.first_node = next_node_number()

    @functools.cached_property
    def training(self) -> dict[int, bool]:
        """Each layer's mode at the time of the call, by the layer's id."""
        return dict(zip(self._layer_ids, self.modes, strict=True))

    @property
    def module(self) -> Module | None:
        return self._module()

    @property
    def held(self) -> list[Held]:
        return self._args.held + self._kwargs.held

    @property
    def has_own_gradients(self) -> bool:
        """Whether a replay's backward can start from the same gradients as the step did."""
        return not self.unkept_gradients or bool(self.tape and self.tape.is_complete)

    @property
    def bytes(self) -> int:
        return sum(held.bytes for held in self.held) + sum(map(_bytes, self.gradients.values()))

    def finish(self, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        # torch shows keyword arguments to a global hook only after the call.
        self._kwargs = KeptInputs(kwargs, self._find)
        trained = {index: t for index, t in enumerate(outputs) if t.grad_fn is not None}
        for index, tensor in trained.items():
            on_gradient(tensor, _gradient_keeper(weakref.ref(self), index))
        size = sum(tensor.numel() * tensor.element_size() for tensor in trained.values())
        if not (may_keep(size, self.device) or REPLAYS.missing):
            self.tape = LossTape(trained)
        if not trained:
            self.frozen_outputs = [Reading(contents_of(tensor)) for tensor in outputs[:4]]

    def arguments(self, rebuild: Callable[[Held], object]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with `rebuild` applied to tensors and objects."""
        return self._args.rebuilt(rebuild), self._kwargs.rebuilt(rebuild)

    def release(self, *, only_objects: bool = False) -> None:
        """Gives up what is large. The call can still be replayed while the script holds it."""
        for held in self.held:
            if not (only_objects and isinstance(held, Argument)):
                held.release()
        for index, gradient in list(self.gradients.items()):
            if _bytes(gradient) > _MAX_BUFFER_BYTES:
                del self.gradients[index]
                self.unkept_gradients.add(index)


def _bytes(tensor: Tensor) -> int:
    """The gradient of a sum is one value, expanded."""
    storage, size = storage_of(tensor), tensor.numel() * tensor.element_size()
    return size if storage is None else min(size, storage.nbytes())


def _gradient_keeper(reference: weakref.ref[ModelCall], index: int) -> Callable[[Any], None]:
    def keep(gradient: Tensor | None) -> None:
        with contextlib.suppress(Exception), unseen(gradient):  # it runs inside the user's backward
            if (call := reference()) and gradient is not None:
                call.had_backward = True
                others = sum(_bytes(kept) for at, kept in call.gradients.items() if at != index)
                if may_keep(others + _bytes(gradient), gradient.device):
                    call.gradients[index] = gradient.detach()
                else:
                    call.unkept_gradients.add(index)

    return keep


def _small_buffers(states: LayerStates) -> dict[tuple[int, str], Tensor]:
    """Copies from before the call, since a stateful layer moves them as it runs."""
    with unseen():
        return {
            (layer, name): buffer.detach().clone()
            for layer, table in states.buffers
            for name, buffer in table.items()
            if type(buffer) is Tensor
            and buffer.numel() * buffer.element_size() <= _MAX_BUFFER_BYTES
        }
