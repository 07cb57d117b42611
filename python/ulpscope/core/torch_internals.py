"""The private parts of torch that the probe uses, and the features that depend on each.

Those that only `ranks/`, `incidents/` or one integration needs are declared there.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from .private_names import Feature

BACKWARD_HOOKS = Feature("backward hooks", "A NaN that an activation's hook replaces is not seen.")
COMPILER = Feature("torch.compile", "Compiled code may go unrecognised, and be compiled again.")
FUNCTION_MODES = Feature(
    "following operations",
    "The loss code is not followed, so a NaN gets its layer at best, and audits find fewer faults.",
)
LAYERS = Feature("layer measurements", "Layers are not measured.")
LIVE_STATE = Feature("the trainer's state", "The editor cannot list the trainer's weights.")
MODULES = Feature("reading modules", "Layers are not followed, and only gradients are checked.")
MODULE_HOOKS = Feature("module hooks", "A hook that a layer adds to itself may run one call early.")
NORMS = Feature("fused norms", "The check on each step takes one kernel for each parameter.")
PROMOTIONS = Feature("promoting layers", "No layer can be run in higher precision.")
REDUCTIONS = Feature("following DDP", "Gradients are not seen before DDP averages them.")
REENTRANCE = Feature(
    "reentrant checkpoints", "In a reentrant checkpoint, a condition on a gradient never holds."
)
REPLAYS = Feature("replays", "No step is replayed, so a NaN gets its layer at best.")
SCALER = Feature(
    "reading the scaler",
    "Under a GradScaler, gradient norms and clipping are not checked, and a skip may be missed.",
)
TRANSFORMS = Feature(
    "recognising transforms", "A call under torch.func or torch.fx may be taken for training."
)
VIEWS = Feature("following views", "A layer whose output is overwritten may lack its gradient.")

FEATURES = [value for value in list(globals().values()) if isinstance(value, Feature)]


def _take(path: str, otherwise: object, *features: Feature) -> Any:
    """Looks up a private name that several features need."""
    found = [feature.take(path, otherwise) for feature in features]
    return found[0]


# torch.compile

get_eval_frame_callback: Callable[[], object] = COMPILER.take(
    "torch._C._dynamo.eval_frame:get_eval_frame_callback", lambda: None
)
set_eval_frame: Callable[[object], object] = COMPILER.take(
    "torch._C._dynamo.eval_frame:set_eval_frame", lambda _: None
)
COMPILER.expect(Module, "_compiled_call_impl", "_call_impl")


def _callback_by_swapping() -> object:
    callback = set_eval_frame(None)
    set_eval_frame(callback)
    return callback


# Before 2.8, torch's getter drops a reference to its result on each call. That frees the compiler,
# or in time None itself, and the process crashes.
if torch.__version__ < "2.8":
    get_eval_frame_callback = _callback_by_swapping


def is_compiled_in_place(module: Module) -> bool:
    """Returns whether `module.compile()` was called, which leaves no wrapper module."""
    return getattr(module, "_compiled_call_impl", None) is not None


# Modes

without_function_modes: Callable[[], contextlib.AbstractContextManager[object]] = _take(
    "torch._C:DisableTorchFunction", contextlib.nullcontext, FUNCTION_MODES, PROMOTIONS
)
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]] = _take(
    "torch._C:_DisableTorchDispatch", contextlib.nullcontext, LAYERS, FUNCTION_MODES, REPLAYS
)
count_dispatch_modes: Callable[[], int] = LAYERS.take(
    "torch._C:_len_torch_dispatch_stack", lambda: 1
)
count_modes, mode_at, pop_mode, push_mode = (
    _take(path, None, FUNCTION_MODES, PROMOTIONS)
    for path in (
        "torch._C:_len_torch_function_stack",
        "torch._C:_get_function_stack_at",
        "torch._C:_pop_torch_function_stack",
        "torch._C:_push_on_torch_function_stack",
    )
)


def function_modes() -> list[object]:
    """Lists this thread's torch function modes, outermost first."""
    return list(map(mode_at, range(count_modes())))


def set_function_modes(modes: list[object]) -> None:
    for _ in range(count_modes()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = REPLAYS.take(
        "torch.utils._python_dispatch:TorchDispatchMode", contextlib.nullcontext
    )
without_scripts_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]] = (
    REPLAYS.take("torch.utils._python_dispatch:_disable_current_modes")
)
REPLAYS.expect(torch.ops.aten.add.Tensor, "_schema")
_dispatch_mode = REPLAYS.take("torch._C:_get_dispatch_mode")
_FAKE = REPLAYS.take("torch._C:_TorchDispatchModeKey.FAKE")
REPLAYS.expect(torch.nn.modules.module, "_global_forward_hooks_with_kwargs")
PROMOTIONS.expect(torch.nn.modules.module, "_global_forward_hooks")


def is_faking() -> bool:
    """Whether operations run on fake tensors, as they do while DTensor works out a sharding."""
    return _dispatch_mode(_FAKE) is not None


# Nested arguments

tree_flatten: Callable[[object], tuple[list[object], Any]] = REPLAYS.take(
    "torch.utils._pytree:tree_flatten", lambda _: ([], None)
)
tree_unflatten: Callable[..., Any] = REPLAYS.take("torch.utils._pytree:tree_unflatten")
tree_map_only: Callable[..., Any] = _take(
    "torch.utils._pytree:tree_map_only", None, REPLAYS, PROMOTIONS
)

# Autograd. It numbers its nodes in the order in which it makes them.

next_node_number: Callable[[], int] = _take(
    "torch._C._autograd:_get_sequence_nr", lambda: 0, FUNCTION_MODES, REPLAYS
)
current_autograd_node: Callable[[], Any] = REPLAYS.take(
    "torch._C:_current_autograd_node", lambda: None
)
is_forward_grad_enabled: Callable[[], bool] = REENTRANCE.take(
    "torch._C:_is_fwd_grad_enabled", lambda: True
)
BACKWARD_HOOKS.take("torch.autograd:Function._backward_cls._forward_cls")
BACKWARD_HOOKS.expect(
    torch.nn.modules.module, "_global_backward_hooks", "_global_backward_pre_hooks"
)
# -1 outside backward.
current_backward_id: Callable[[], int] = _take(
    "torch._C:_current_graph_task_id", None, REDUCTIONS, PROMOTIONS
)
after_this_backward: Callable[[Callable[[], None]], None] = REDUCTIONS.take(
    "torch.autograd:Variable._execution_engine.queue_callback"
)
REDUCTIONS.expect(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module")
REPLAYS.expect(torch.autograd.function.BackwardCFunction, "_input_metadata")


def has_ended_forward(context: Any) -> bool:
    """Whether a custom function's `forward` has returned, and its node is in the graph."""
    return bool(context._input_metadata)


# Given a storage's `_cdata`, it counts the tensors on that memory, and its Python object.
storage_users: Callable[[int], int] = REPLAYS.take("torch._C:_storage_Use_Count")


# Tensors

has_storage: Callable[[Tensor], bool] = _take(
    "torch._C:_has_storage", lambda _: False, FUNCTION_MODES, REPLAYS
)
for _feature in (FUNCTION_MODES, REPLAYS):
    _feature.expect(torch.autograd.function.BackwardCFunction, "_sequence_nr")
    _feature.expect(torch.UntypedStorage, "_cdata")
if not hasattr(torch.UntypedStorage, "_cdata"):  # which identifies a storage
    has_storage = lambda _: False  # noqa: E731
VIEWS.expect(Tensor, "_base")
REPLAYS.expect(Tensor, "_base", "_backward_hooks", "_post_accumulate_grad_hooks", "_version")
# In-place writes raise a tensor's version, and backward refuses one that has risen.
preserving_version: Callable[[Tensor], contextlib.AbstractContextManager[object]] = REPLAYS.take(
    "torch.autograd.grad_mode:_unsafe_preserve_version_counter"
)


def version_of(tensor: Tensor) -> int | None:
    """Returns the count of in-place writes, or None for a tensor from inference mode."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def _norms_one_by_one(tensors: Sequence[Tensor], order: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


foreach_norm: Callable[[list[Tensor], int, torch.dtype], list[Tensor]] = NORMS.take(
    "torch:_foreach_norm", _norms_one_by_one
)

# torch.func and torch.fx


def _hides_its_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return tensor.layout is torch.strided
    return False


is_transformed: Callable[[Tensor], bool] = TRANSFORMS.take(
    "torch._C._functorch:is_functorch_wrapped_tensor", _hides_its_storage
)
is_in_transform: Callable[[], bool] = TRANSFORMS.take(
    "torch._C:_are_functorch_transforms_active", lambda: False
)
is_jit_tracing: Callable[[], bool] = TRANSFORMS.take(
    "torch._C:_is_tracing", vars(torch.jit)["is_tracing"]
)
_fx = TRANSFORMS.take("torch.fx._symbolic_trace")
# Later versions of torch keep the flag for each thread.
_is_in_fx: Callable[[], bool] | None = getattr(_fx, "_get_is_fx_tracing", None)
if _is_in_fx is None:
    TRANSFORMS.take("torch.fx._symbolic_trace:_is_fx_tracing_flag")


def is_being_traced() -> bool:
    is_in_fx = _is_in_fx() if _is_in_fx else getattr(_fx, "_is_fx_tracing_flag", False)
    return is_in_fx or is_in_transform()


# Modules and scalers

MODULES.expect(Module(), "_modules", "_parameters", "_buffers")
MODULE_HOOKS.expect(Module(), "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
LIVE_STATE.expect(Module(), "_non_persistent_buffers_set")
SCALER.expect(torch.amp.GradScaler("cpu"), "_scale", "_growth_tracker", "_per_optimizer_states")


def has_compiled() -> bool:
    """Returns whether any code has been compiled. It is true if that cannot be told."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(getattr(compiler, "FRAME_COUNTER", 1))
