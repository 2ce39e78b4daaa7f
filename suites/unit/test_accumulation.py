"""The accumulator's limits against a bit-level model, and against real tensor cores."""

import dataclasses

import pytest
import torch

from quantcheck.harness.ops.dimensions import Dimension
from quantcheck.harness.oracle.accumulation import accumulation_error
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.instructions import FLOAT32_SUM, HOPPER_FP8
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from suites.unit.helpers import needs_gpu

SMALLEST = torch.tensor(2.0**-6, dtype=torch.float64)
DATA = {
    "subnormals": lambda *shape: torch.randn(shape) * 2 ** (torch.rand(shape[0], 1) * 12 - 10),
    "gaussian": lambda *shape: torch.randn(shape) * 100,
    "same_sign": lambda *shape: torch.rand(shape) * 448,
    "heavy_tails": lambda *shape: torch.randn(shape) * 2 ** (torch.rand(shape) * 14 - 7),
    "sparse": lambda *shape: torch.randn(shape) * 100 * (torch.rand(shape) < 0.05),
}
every_case = pytest.mark.parametrize(
    ("data", "length"), [(data, length) for data in DATA for length in (32, 128, 1024, 4096)]
)


def operands(data, length):
    torch.manual_seed(0)
    return [DATA[data](48, length).clamp(-448, 448).to(torch.float8_e4m3fn) for _ in range(2)]


def assert_within_limits(got, a, b, accumulator):
    smallest = SMALLEST.expand(a.shape), SMALLEST.expand(b.shape)
    limits = accumulation_error(a.double(), b.double(), accumulator, smallest)
    error = got.double() - a.double() @ b.double().t()
    assert (error.abs() <= limits.worst).all()
    assert (error.norm(dim=1) <= limits.typical.norm(dim=1)).all()
    return float(error.norm() / limits.typical.norm())


@every_case
@pytest.mark.parametrize("generation", ["sm89", "sm90"])
@pytest.mark.parametrize("promote_every", [None, 128])
def test_the_model_stays_within_the_limits(data, length, generation, promote_every):
    a, b = operands(data, length)
    accumulator = GENERATIONS[generation].accumulator(RECIPES["fp8_current"])
    got = truncating_matmul(a, b, step=accumulator.step, promote_every=promote_every)
    assert_within_limits(got, a, b, dataclasses.replace(accumulator, promoted_every=promote_every))


@every_case
def test_float32_stays_within_its_limits(data, length):
    a, b = operands(data, length)
    assert_within_limits(a.float() @ b.float().t(), a, b, FLOAT32_SUM)


@pytest.mark.parametrize("data", ["gaussian", "same_sign"])
def test_hoppers_limits_are_within_ten_times_its_error(data):
    a, b = operands(data, 1024)
    assert (
        assert_within_limits(
            truncating_matmul(a, b), a, b, GENERATIONS["sm90"].accumulator(RECIPES["fp8_current"])
        )
        > 0.1
    )


@needs_gpu
@every_case
@pytest.mark.parametrize("fast", [False, True])
def test_this_gpu_stays_within_its_limits(data, length, fast, record_property):
    generation = GENERATIONS[detect().generation]
    if "fp8_current" not in generation.recipes or torch.version.hip:
        pytest.skip("needs an E4M3 GEMM")
    a, b = operands(data, length)
    one = torch.ones((), device="cuda")
    got = torch._scaled_mm(
        a.cuda(), b.cuda().t(), one, one, out_dtype=torch.float32, use_fast_accum=fast
    )
    record_property(
        "share",
        assert_within_limits(got.cpu(), a, b, generation.accumulator(RECIPES["fp8_current"])),
    )


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("promote_every", [None, 128])
def test_a_sum_with_repeated_terms_stays_within_the_limits_of_its_short_form(data, promote_every):
    a, b = operands(data, 640)
    dimension = Dimension("features", "inner", 14_272, tail=64, block=64)
    blocks = torch.repeat_interleave(dimension.copies)
    whole = (
        t.view(torch.uint8).view(48, 10, 64)[:, blocks].flatten(1).view(t.dtype) for t in (a, b)
    )
    got = truncating_matmul(*whole, promote_every=promote_every).double()

    accumulator = dataclasses.replace(HOPPER_FP8.accumulator, promoted_every=promote_every)
    repeats = dimension.repeats
    a, b, smallest = a.double() * repeats, b.double(), SMALLEST.expand(a.shape)
    limits = accumulation_error(a, b, accumulator, (smallest * repeats, smallest), repeats)
    error = got - a @ b.t()
    assert (error.abs() <= limits.worst).all()
    assert (error.norm(dim=1) <= limits.typical.norm(dim=1)).all()
    if data == "gaussian" and not promote_every:
        assert error.norm() > limits.typical.norm() / 10
