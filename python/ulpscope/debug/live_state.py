"""Lists the trainer's weights and optimizer state, and copies out byte ranges of them."""

import json
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core.frameworks import Framework, ask
from ..core.log import Json
from ..link.debugger import Query
from ..link.refusal import Refusal
from ..observe.measure import dtype_name
from ..observe.models import join, layers_of
from ..observe.optimizers import parameters_of
from ..observe.safetensors import raw_bytes
from ..observe.shards import local_shard
from ..step.context import Context


class LiveState:
    """Reads the trainer's tensors. Only for the training thread. `release` drops all references."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_name: dict[str, Tensor] | None = None

    def answer(self, query: Query) -> tuple[bytes, Json]:
        """Returns the list of tensors or a range of one, and the step that they are from."""
        params, facts = query.params, {"step": self._context.optimizers.steps_done - 1}
        if query.method == "stateBytes":
            return self._read(params["tensor"], params["offset"], params["length"]), facts
        return json.dumps({"tensors": [_describe(*it) for it in self._walk()]}).encode(), facts

    def _read(self, name: str, offset: int, length: int) -> bytes:
        if self._by_name is None:
            self._by_name = {name: tensor for name, tensor, _ in self._walk()}
        if name not in self._by_name:
            raise _changed(name)
        tensor = local_shard(self._by_name[name]).detach()
        width = tensor.element_size()
        if offset % width or length % width or offset + length > tensor.numel() * width:
            raise _changed(name)
        parts = _flat_parts(tensor, offset // width, (offset + length) // width)
        return b"".join(map(raw_bytes, parts))

    def release(self) -> None:
        self._by_name = None

    def _walk(self) -> Iterator[tuple[str, Tensor, Json]]:
        """Yields every tensor under its `state_dict()` name, so that names match a saved file's."""
        models = self._context.models.items()
        for model_name, model in models:
            for path, layer in layers_of(model):
                for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                    is_saved = key not in layer._non_persistent_buffers_set
                    if is_saved and tensor is not None and not is_lazy(tensor):
                        name = join(model_name if len(models) > 1 else "", join(path, key))
                        offload = ask(Framework.offloaded, layer, key) if tensor.is_meta else None
                        yield name, tensor, offload or {}

        in_use = [it for it in reversed(self._context.optimizers.built()) if it.state]
        for number, optimizer in enumerate(in_use):
            prefix = f"optimizer_{number}" if number else "optimizer"
            for index, parameter in enumerate(parameters_of(optimizer)):
                # `state` is a defaultdict, so only `get` leaves it as it was.
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        yield f"{prefix}.state.{index}.{key}", value, {}


def _changed(name: str) -> Refusal:
    return Refusal("unknown-tensor", f"The trainer's {name!r} is gone or has changed. Read again.")


def _describe(name: str, tensor: Tensor, offload: Json) -> Json:
    local = local_shard(tensor)
    shape = [] if local.is_nested else list(local.shape)
    entry: Json = {"name": name, "dtype": dtype_name(local.dtype), "shape": shape}
    if local is not tensor and local.shape != tensor.shape:
        entry["where"] = f"this rank's shard of {list(tensor.shape)}"
    elif local.device.type not in ("cpu", "meta"):
        entry["where"] = f"on {local.device}"
    if local.is_meta:
        entry["absent"] = f"it is {offload['where']}" if offload else "it is on the meta device"
    elif local.layout != torch.strided or local.is_nested or local.is_quantized:
        entry["absent"] = "only dense tensors are read from a trainer"
    elif hasattr(local, "__tensor_flatten__"):
        entry["absent"] = f"its class, {type(local).__name__}, keeps them in a form of its own"
    elif local.numel() and not local.untyped_storage().nbytes():
        entry["absent"] = "its memory is freed between uses"
    return {**entry, "storage": str(id(tensor)), **offload}


def _flat_parts(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yields views that cover a row-major range. Flattening a strided tensor would copy it all."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.reshape(-1)[start:stop]
        return
    per_row = math.prod(tensor.shape[1:])
    while start < stop:
        row, inside = divmod(start, per_row)
        whole_rows = 0 if inside else (stop - start) // per_row
        count = whole_rows * per_row or min(per_row - inside, stop - start)
        if whole_rows:
            yield tensor[row : row + whole_rows]
        else:
            yield from _flat_parts(tensor[row], inside, inside + count)
        start += count
