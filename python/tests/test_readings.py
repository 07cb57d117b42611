"""What the probe reads from a tensor, on values and views that are easy to get wrong."""

import math

import pytest
import torch
from safetensors.torch import load

from ulpscope.observe.fingerprint import fingerprints
from ulpscope.observe.measure import Reading
from ulpscope.observe.safetensors import safetensors_bytes

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def counts_and_range(tensor):
    summary = Reading(tensor, thorough=True).summary()
    return [summary.get(key) for key in ("nan", "inf", "min", "max")]


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_code_that_is_a_nan_counts_as_one(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    nans, limits = values[values.isnan()], torch.finfo(dtype)
    assert counts_and_range(nans) == [len(nans), 0, None, None]
    assert counts_and_range(values.flip(0)) == pytest.approx([len(nans), 2, limits.min, limits.max])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("other", [math.inf, -math.inf, 0.0, -2.0])
def test_one_value_among_nans_is_found(dtype, other):
    values = torch.tensor([math.nan, -math.nan], dtype=dtype).repeat(33, 2)
    assert counts_and_range(values.T) == [132, 0, None, None]
    values[20, 2] = other
    rest = [1, None, None] if math.isinf(other) else [0, other, other]
    assert counts_and_range(values.T) == [131, *rest]
    assert counts_and_range(values[:, 2]) == [32, *rest]


def test_a_lazily_negated_view_is_read():
    values = torch.full((5,), complex(math.nan, math.nan)).conj().imag
    assert values.is_neg()
    assert counts_and_range(values) == [5, 0, None, None]


def test_a_lazily_negated_view_has_the_fingerprint_of_its_values():
    view = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    prints = fingerprints({"view": view, "values": torch.tensor([-2.0, 4.0])})
    assert prints["view"] == prints["values"]


def test_lazy_views_are_saved_with_their_signs():
    conjugated = torch.tensor([1 + 2j]).conj()
    saved = load(safetensors_bytes({"z": conjugated, "imag": conjugated.imag}, {}))
    assert saved["z"].tolist() == [1 - 2j]
    assert saved["imag"].tolist() == [-2.0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn])
def test_nans_with_the_same_bits_are_counted_in_any_layout(dtype):
    values = torch.full((6, 10), math.nan).to(dtype)
    for view in (values, values.t()[::2], values[:1].expand(7, 10), values[0, 0]):
        assert counts_and_range(view) == [view.numel(), 0, None, None]
