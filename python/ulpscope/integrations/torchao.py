"""Recognises torchao's low-precision layers, whose dtypes look like any other layer's.

It goes by class names and attributes, so it imports nothing and survives torchao's moves.
"""

from torch import Tensor
from torch.nn import Module

from ..observe.shards import local_shard
from .integration import Integration

# Parameters that keep ordinary values, and quantize them only inside a product.
_WRAPPERS = {
    "TrainingWeightWrapperBaseTensor",
    "ScaledGroupedMMTensor",
    "WeightWithDynamicFloat8CastTensor",
}

_FIXED_RECIPES = {
    "Float8BlockwiseLinear": "fp8 blockwise",
    "NVFP4Linear": "nvfp4",
    "MXLinear": "mx",
}


class Torchao(Integration):
    part = "recognising torchao's layers"

    def stored_values(self, tensor: Tensor) -> Tensor:
        return _stored_values(tensor)

    def recipe(self, layer: Module) -> str | None:
        return recipe_of(layer)


def _stored_values(tensor: Tensor) -> Tensor:
    """The plain tensor inside one of torchao's weight wrappers, or else the tensor itself."""
    if _WRAPPERS.isdisjoint(_torchao_classes(tensor)):
        return tensor
    # Not by `__tensor_flatten__`, which syncs in one of them to test a precomputed scale.
    inside = (it for it in vars(tensor).values() if isinstance(it, Tensor))
    return next((it for it in inside if it.shape == tensor.shape), tensor)


def recipe_of(module: Module) -> str | None:
    """Returns the layer's recipe, such as "fp8 rowwise", named as on the Check page."""
    for name in _torchao_classes(module):
        if name == "Float8Linear":
            return _float8_recipe(getattr(module, "config", None))
        if name == "MXFP8Linear":
            return _mx_recipe(module)
        if name in _FIXED_RECIPES:
            return _FIXED_RECIPES[name]

    for parameter in module.parameters(recurse=False):
        weight = local_shard(parameter)
        classes = _torchao_classes(weight)
        config = getattr(weight, "config", None)
        if "MXFP8TrainingWeightWrapperTensor" in classes:
            return _mx_recipe(config)
        if "Float8TrainingWeightWrapperTensor" in classes or "ScaledGroupedMMTensor" in classes:
            if _stored_values(weight).ndim == 3:
                return "fp8 MoE rowwise"
            return f"fp8 {getattr(config, 'float8_linear_recipe', 'rowwise')}"
    return None


def _torchao_classes(value: object) -> list[str]:
    return [cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torchao.")]


def _float8_recipe(config: object) -> str:
    """Infers the recipe from how each operand is cast, since the layer keeps no recipe name."""
    operands = ("input", "weight", "grad_output", "weight_for_grad_input")
    for_weight = ("input_for_grad_weight", "grad_output_for_grad_weight")
    casts = [_cast(getattr(config, f"cast_config_{it}", None)) for it in operands + for_weight]
    rounds = getattr(config, "round_scales_to_power_of_2", False)
    if casts == ["tensorwise"] * 6:
        return "fp8 tensorwise, power-of-two scales" if rounds else "fp8 tensorwise"
    if casts == ["axiswise"] * 6:
        name = "fp8 rowwise"
    elif casts == ["axiswise"] * 3 + ["tensorwise"] + ["disabled"] * 2:
        name = "fp8 rowwise_with_gw_hp"
    else:
        return "fp8 delayed" if "delayed" in casts else "fp8 custom"
    return name if rounds else f"{name}, unrounded scales"


def _cast(config: object) -> str:
    kind = _enum_value(config, "scaling_type")
    granularity = _enum_value(config, "scaling_granularity") or "tensorwise"
    return granularity if kind == "dynamic" else kind


def _mx_recipe(config: object) -> str:
    mode = _enum_value(config, "scale_calculation_mode")
    name = "mxfp8 wgrad_with_hp" if getattr(config, "wgrad_with_hp", False) else "mxfp8"
    return name if mode in ("", "rceil") else f"{name}, {mode} scales"


def _enum_value(owner: object, attribute: str) -> str:
    return str(getattr(getattr(owner, attribute, None), "value", ""))
