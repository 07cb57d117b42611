"""A profile's shortcuts give what the longer way does: in its file, and in backward."""

import itertools
import sys

import pytest
import torch

from ulpscope.precision import execute, wide_products
from ulpscope.precision.store import Store
from ulpscope.precision.sums import dot
from ulpscope.precision.tape import Line, Op, Place, Ref, Slot, Value
from ulpscope.replay.spill import SpillFile, bytes_of


def test_a_tensor_that_was_dropped_leaves_its_room_in_the_file_and_no_other_is_overwritten():
    store, count = Store(), 1 << 18
    kept = store.keep_for_later_run(torch.full([count], -1.0))
    for number in range(5):
        held = store.keep_for_later_run(torch.full([count], float(number)))
        assert held.tensor is None
        assert held.get().unique().tolist() == [number]
    assert kept.get().unique().tolist() == [-1]
    assert kept.space.file.size == 3 * kept.bytes
    store.close()


def test_a_spill_leaves_the_storage_resizable_and_refuses_one_that_was_freed():
    tensor, file = torch.arange(64.0), SpillFile()
    data = bytes_of(tensor[8:])
    extent = file.write(data)
    tensor.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(RuntimeError, match="was freed"):
        file.write(data)
    tensor.untyped_storage().resize_(256)
    file.read(extent, data)
    assert tensor[8:].tolist() == list(range(8, 64))
    file.close()


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on a file's size")
def test_a_write_that_fails_near_its_end_leaves_the_earlier_tensors_readable():
    import resource

    store, count = Store(), 1 << 18
    first = store.keep_for_later_run(torch.ones(count))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * first.bytes - 100, limits[1]))
    try:
        second = store.keep_for_later_run(torch.ones(count))
        totals = [it.get().sum().item() for it in (first, second)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (first.tensor is None, second.tensor is None) == (True, False)
    assert totals == [count, count]
    store.close()


def test_a_dot_product_with_float64_has_that_range():
    assert dot(torch.ones(4096).bfloat16(), torch.full([4096], 2.0**200, dtype=float)) == 2.0**212


def ref_of(tensor):
    value = Value(tensor.numel(), tensor.dtype, tensor.device)
    return Ref(value, tuple(tensor.shape), tensor.stride(), 0, flows=True)


@pytest.mark.parametrize("name", ["add", "mul"])
@pytest.mark.parametrize("wide", [False, True])
def test_the_gradients_of_a_sum_or_a_product_are_autograds_to_the_bit(name, wide):
    torch.manual_seed(0)
    dtypes, shapes = (torch.bfloat16, torch.float16, torch.float32), ((5, 7), (7,), (5, 1), ())
    function, place = getattr(torch, name), Place(Line("train.py", 1))
    for kinds in itertools.product(itertools.product(shapes, dtypes), repeat=2):
        operands = [torch.randn(shape).to(dtype) for shape, dtype in kinds]
        result = function(*operands)
        refs = list(map(ref_of, operands)), [ref_of(result)]
        gradients = [torch.randn(result.shape)]
        short, through_autograd = (
            execute.backward(
                Op(it, name, (Slot(0), Slot(1)), {}, *refs, place, rounds=True),
                operands,
                wide,
                gradients,
                [0, 1],
            )
            for it in (function, lambda *args: function(*args))
        )
        torch.testing.assert_close(short, through_autograd, rtol=0, atol=0, msg=str(kinds))


def linear_with_gradients(operands, wide):
    """Returns the result and every gradient, as a profile computes them and as autograd does."""
    linear = torch.nn.functional.linear
    result = linear(*operands)
    slots = tuple(map(Slot, range(len(operands))))
    refs = list(map(ref_of, operands)), [ref_of(result)]
    op = Op(linear, "linear", slots, {}, *refs, Place(Line("train.py", 1)), rounds=True)
    op.is_product = True
    gradient, wanted = torch.randn(result.shape).to(result.dtype), list(range(len(operands)))
    found = execute.forward(op, operands, wide)
    found += execute.backward(op, operands, wide, [gradient], wanted)
    leaves = [(it.double() if wide else it.clone()).requires_grad_() for it in operands]
    truth = linear(*leaves)
    return found, [truth.detach(), *torch.autograd.grad(truth, leaves, gradient.to(truth.dtype))]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "expanded"])
def test_a_large_product_in_float32_is_within_its_rounding_of_float64(layout, has_bias):
    torch.manual_seed(0)
    weight = {
        "contiguous": torch.randn(257, 300),
        "transposed": torch.randn(300, 257).t(),
        "sliced": torch.randn(257, 600)[:, ::2],
        "expanded": torch.randn(1, 300).expand(257, 300),
    }[layout]
    operands = [torch.randn(3, 100, 300), weight, *[torch.randn(257)] * has_bias]
    for found, truth in zip(*linear_with_gradients(operands, wide=True), strict=True):
        assert (found.shape, found.dtype) == (truth.shape, torch.float32)
        assert (found - truth).norm() < 2e-6 * truth.norm()


def test_a_large_product_that_runs_as_recorded_has_autograds_bits():
    torch.manual_seed(0)
    operands = [torch.randn(300, 1000), torch.randn(257, 1000)]
    torch.testing.assert_close(*linear_with_gradients(operands, wide=False), rtol=0, atol=0)


@pytest.mark.parametrize("variable", ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"])
def test_onednn_makes_no_float32_product_where_it_may_round(variable, monkeypatch):
    x, calls = torch.ones(256, 256), []
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *_: calls.append(1))
    wide_products.linear(x, x)
    monkeypatch.setenv(variable, "STRICT")  # Another value would last beyond this test.
    assert wide_products.linear(x, x).unique().tolist() == [256]
    assert calls == [1]
