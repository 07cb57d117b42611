"""Records one call of a model by the script, with all that is needed to replay it."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frames import Frame
from ..core.torch_internals import REPLAYS, next_node_number, without_function_modes
from ..observe.compiled import Compiled
from ..observe.measure import Reading, backward_hook, contents_of, on_gradient, unseen_on
from ..observe.models import LayerList, is_spread, unwrap
from ..observe.source import script_stack
from .ambient import CPU, RandomState, accelerators, autocast_state
from .kept_inputs import ALWAYS_KEPT, Argument, Held, KeptInputs, detached, may_keep
from .live_trace import LiveTrace
from .loss_tape import LossTape
from .provenance import Value, storage_of

_MAX_BUFFER_BYTES = 64 << 10  # running statistics and amax histories, not masks or position tables


class ModelCall:
    # Defaults are on the class, since an ordinary step would pay for setting each of them.
    is_compiled = draws_when_compiled = False  # in any part
    whole: weakref.ref[Compiled] | None = None  # if the model was compiled as a whole
    _kwargs = KeptInputs({}, lambda _: None)
    tape: LossTape | None = None  # with which a replay can make the unkept gradients again
    loss_tape: LossTape | None = None  # the same, but also where the gradients are kept
    frozen_outputs: Sequence[Reading] = ()  # only of a call that gets no gradient
    expects_gradient = had_backward = False
    gradient_after: Reading | None = None  # of one weight, once its backward had run
    live: LiveTrace | None = None  # if its operations were followed as it ran
    modes: Mapping[int, bool] = {}  # by each layer's id, if they were kept for this call
    attributes: Mapping[int, dict[str, object]] = {}  # those that calls change, likewise

    # The outcome of the last replay.
    failure: str | None = None  # why it could not be made
    error: str | None = None  # what the model raised, if that was why
    needs_force = False  # it could be made, but would leave a trace
    changes_state = False  # so the step may have run with other state than the replay
    changes_inputs = False
    can_spill = True
    has_collectives = False
    was_joint = False  # Other ranks have taken part in a replay of it.
    sent: Sequence[Value] = ()  # the first non-finite ones that a traced replay gave to those

    def __init__(
        self,
        module: Module,
        label: Frame,
        layers: LayerList,
        args: tuple[Any, ...],
        find: Callable[[Tensor], Value | None],
    ) -> None:
        model = unwrap(module)
        self._module = weakref.ref(model)
        self.is_wrapped = model is not module
        self._find = find
        self.label = label
        self.stack = script_stack()
        self._args = KeptInputs(args, find)

        # Of its outputs, by their position among the floating-point ones.
        self.gradients: dict[int, Tensor] = {}
        self._gradient_bytes: dict[int, int] = {}
        self.unkept_gradients: set[int] = set()  # for their size

        first = layers.first_parameter()
        self.is_frozen = first is not None and not first.requires_grad
        self.device = CPU if first is None else first.device
        self.devices = accelerators(self.device, *self._args.devices)
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = autocast_state(self.devices)
        self.random = RandomState(self.devices)
        self.was_training = model.training
        self.buffers = _small_buffers(layers) if layers.with_buffers else {}
        self.first_node = next_node_number()

    @property
    def module(self) -> Module | None:
        return self._module()

    @property
    def is_spread(self) -> bool:
        return (module := self.module) is not None and is_spread(module)

    def layers(self) -> list[Module]:
        return [] if (module := self.module) is None else list(module.modules())

    @property
    def held(self) -> list[Held]:
        return self._args.held + self._kwargs.held

    def earlier_values(self) -> list[Value]:
        """Returns its arguments as a trace saw them being computed."""
        return [it.earlier for it in self.held if isinstance(it, Argument) and it.earlier]

    @property
    def has_own_gradients(self) -> bool:
        """Whether a replay's backward can start from the same gradients as the step did."""
        return not self.unkept_gradients or bool(self.tape and self.tape.is_complete)

    @property
    def bytes(self) -> int:
        total = sum(self._gradient_bytes.values())
        for held in self._args.held + self._kwargs.held:
            total += held.bytes
        return total

    def finish(self, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        # torch shows keyword arguments to a global hook only after the call.
        if kwargs:
            self._kwargs = KeptInputs(kwargs, self._find)
        trained, size, own = {}, 0, weakref.proxy(self)
        for index, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                trained[index] = tensor
                size += tensor.numel() * tensor.element_size()
                on_gradient(tensor, backward_hook(ModelCall._keep_gradient, own, index))
        self.expects_gradient = bool(trained)
        if trained and not REPLAYS.missing:
            is_needed = not may_keep(size, self.device)
            self.loss_tape = LossTape(trained, is_needed=is_needed)
            self.tape = self.loss_tape if is_needed else None
        if not trained:
            self.frozen_outputs = [Reading(contents_of(tensor)) for tensor in outputs[:4]]

    def _keep_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self.had_backward = True
        with without_function_modes():
            sizes = self._gradient_bytes | {index: _bytes(gradient)}
            total = sum(sizes.values())
            if total <= ALWAYS_KEPT or may_keep(total, gradient.device):
                self.gradients[index], self._gradient_bytes = detached(gradient), sizes
            else:
                self.unkept_gradients.add(index)

    def arguments(self, rebuild: Callable[[Held], object]) -> tuple[Any, Any]:
        """Returns the arguments and keywords, with `rebuild` applied to tensors and objects."""
        return self._args.rebuilt(rebuild), self._kwargs.rebuilt(rebuild)

    def copy_inputs(self) -> tuple[KeptInputs, KeptInputs]:
        """Copies the arguments, for a later step. Raises `Refused` if it cannot."""
        return self._args.copied(), self._kwargs.copied()

    def with_inputs(self, inputs: tuple[KeptInputs, KeptInputs]) -> "ModelCall":
        """Returns a call of the model in this call's state, with other arguments."""
        other = copy.copy(self)
        other._args, other._kwargs = inputs
        return other

    def release(self, *, only_objects: bool = False) -> None:
        """Frees large inputs and gradients. A replay still works while the script holds them."""
        for held in self.held:
            if not (only_objects and isinstance(held, Argument)):
                held.release()
        if self.loss_tape and not self.tape:
            self.loss_tape.release()
        for index, size in list(self._gradient_bytes.items()):
            if size > _MAX_BUFFER_BYTES:
                del self.gradients[index], self._gradient_bytes[index]
                self.unkept_gradients.add(index)


def _bytes(tensor: Tensor) -> int:
    """Returns the memory in use, which is small for an expanded tensor such as a sum's gradient."""
    size = tensor.numel() * tensor.element_size()
    storage = storage_of(tensor) if size > _MAX_BUFFER_BYTES else None
    return size if storage is None else min(size, storage.nbytes())


def _small_buffers(layers: LayerList) -> dict[tuple[int, str], Tensor]:
    """Copies the small buffers before the call, since a stateful layer changes them as it runs."""
    with unseen_on():  # Only plain tensors are copied.
        return {
            (key, name): (buffer.detach() if buffer.requires_grad else buffer).clone()
            for key, layer in layers.with_buffers.items()
            for name, buffer in layer._buffers.items()
            if type(buffer) is Tensor
            and buffer.numel() * buffer.element_size() <= _MAX_BUFFER_BYTES
        }
