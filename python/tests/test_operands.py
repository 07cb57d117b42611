"""The memory that a trainer spends on the operands that Check All Layers asks for."""

import tracemalloc

import torch
from safetensors.torch import load

from ulpscope.observe.capture import Capture
from ulpscope.observe.optimizers import Optimizers
from ulpscope.observe.safetensors import safetensors_bytes


def test_a_large_weight_is_sampled_more_thinly_for_a_check_of_all_layers():
    layer, x = torch.nn.Linear(512, 16384), torch.ones(2, 512)
    sizes = []
    for operands_only in (False, True):
        capture = Capture(layer, operands_only=operands_only)
        capture.enter(layer, (x,))
        capture.leave(layer, {}, layer(x))
        sizes.append(load(capture.to_bytes(0, Optimizers(), None, {}))["product.0.weight"].numel())
    assert sizes == [1 << 23, 1 << 22]


def test_packing_holds_one_copy_of_the_values():
    tensors = {"weight": torch.randn(2048, 2048).T, "odd": torch.ones(3, dtype=torch.int8)}
    tracemalloc.start()
    try:
        packed = safetensors_bytes(tensors, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * len(packed)
    assert all(map(torch.equal, map(load(packed).get, tensors), tensors.values()))
