"""The statistics of the condition language, against torch's own casts and reductions."""

import math

import pytest
import torch

from ulpscope.debug.statistics import statistic

# As src/expression sends them.
LIMITS = {
    torch.float16: {"flush": 2**-25, "max": 65504, "tie": 65520, "tieOverflows": True},
    torch.float8_e4m3fn: {"flush": 2**-10, "max": 448, "tie": 464, "tieOverflows": False},
}


def measure(name, tensor, **more):
    return statistic({"name": name, "of": {"path": ["t"], "slices": []}, **more}, tensor).item()


@pytest.fixture
def values():
    generator = torch.Generator().manual_seed(0)
    spread = 2.0 ** torch.randint(-30, 20, (50, 40), generator=generator)
    values = torch.randn(50, 40, generator=generator) * spread
    values[0, :9] = torch.tensor(
        [0, 2**-25, 2**-10, 464, 65520, 65519, math.nan, math.inf, -math.inf]
    )
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_are_of_the_finite_values(values, dtype):
    values = values.to(dtype)
    finite = values[values.isfinite()].double()
    for name in ("min", "max", "sum", "mean", "std", "norm"):
        assert measure(name, values) == pytest.approx(getattr(finite, name)().item(), rel=1e-6)
    assert measure("absmax", values) == finite.abs().max()
    assert [measure(name, values) for name in ("nan", "inf", "zeros")] == [1, 2, 1 / 1997]
    assert math.isnan(measure("max", values[0, 6:9]))


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("scaling", [None, "tensorwise", "rowwise"])
def test_underflow_is_what_a_cast_flushes(values, dtype, scaling):
    finite, limits = values.nan_to_num(0, 0, 0), LIMITS[dtype]
    amax = finite.abs().amax(-1, keepdim=True) if scaling == "rowwise" else finite.abs().max()
    scaled = finite * (limits["max"] / amax) if scaling else finite
    flushed = scaled.to(dtype).float()[finite != 0] == 0
    found = measure("underflow", values, format=limits, scaling=scaling)
    assert found == pytest.approx(flushed.double().mean().item())


def test_saturation_is_what_a_cast_overflows(values):
    overflowed = values[values.isfinite()].half().isinf().double().mean().item()
    assert measure("saturation", values, format=LIMITS[torch.float16]) == pytest.approx(overflowed)
