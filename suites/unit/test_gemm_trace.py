"""The `structure` check follows values through kernels."""

import pytest
import torch

from quantcheck.harness.execution.gemm_trace import FORWARD, GemmTrace
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.judge.checks import structure
from quantcheck.suites.mutants.plain import hidden
from quantcheck.suites.mutants.plain.hidden import launch
from suites.unit.helpers import DEVICE, config_of, findings_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def halve(source, target, scale):
    at = tl.arange(0, 1024)
    values = tl.load(source + at)
    tl.store(scale, tl.max(values))
    tl.store(target + at, (values / 2).to(target.dtype.element_ty))


@triton.jit
def product(a, b):
    return tl.dot(a, b)


@triton.jit
def multiply(a, b, scale, target):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(target + at, product(tl.load(a + at), tl.load(b + at)) * tl.load(scale))


def halved(matrix, dtype):
    result, scale = torch.empty_like(matrix, dtype=dtype), matrix.new_empty(1)
    halve[(1,)](matrix, result, scale)
    return result, scale


def in_torch(a, b, scale):
    return (a.float() * scale) @ b.float()


def in_triton(a, b, scale):
    multiply[(1,)](a, b, scale, result := scale.new_empty(32, 32))
    return result


def forward_gemms(gemm, dtype):
    x, weight = (torch.randn(32, 32, device=DEVICE) for _ in range(2))
    trace = GemmTrace(DEVICE, [x, weight], {"weight": weight}, lambda: False)
    with running_kernels(DEVICE, trace.launched), trace:
        (a, scale), (b, _) = halved(x, dtype), halved(weight, dtype)
        loss = gemm(a, b, scale).sum()
    return trace.of_layer("weight", loss, None)[FORWARD]


@pytest.mark.parametrize("gemm", [in_torch, in_triton])
@pytest.mark.parametrize(
    ("dtype", "unquantised"), [(torch.float8_e5m2, None), (torch.float16, "torch")]
)
def test_a_gemm_is_found_with_the_format_of_its_operands(gemm, dtype, unquantised):
    (found,) = forward_gemms(gemm, dtype)
    assert (found.unquantised and found.unquantised[:5]) == unquantised


@pytest.mark.parametrize("allocate", [torch.empty, torch.zeros])
def test_what_a_hidden_launch_writes_is_not_taken_for_quantised(allocate):
    def gemm(a, b, scale):
        return in_torch(launch(allocate(32, 32, device=DEVICE), a.float), b, scale)

    (found,) = forward_gemms(gemm, torch.float8_e5m2)
    assert found.unquantised == "torch.float32"


@triton.jit
def cast_and_multiply(
    a, b, scale_a, scale_b, out, n: tl.constexpr, k: tl.constexpr, both: tl.constexpr
):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns, inner = tl.arange(0, n)[None, :], tl.arange(0, k)
    first = tl.load(a + rows * k + inner[None, :])
    second = tl.load(b + columns * k + inner[:, None])
    first = (first / tl.load(scale_a)).to(tl.float8e4nv).to(tl.float32)
    second = second / tl.load(scale_b)
    if both:
        second = second.to(tl.float8e4nv).to(tl.float32)
    total = tl.dot(first, second, input_precision="ieee") * tl.load(scale_a) * tl.load(scale_b)
    tl.store(out + rows * n + columns, total)


@pytest.mark.parametrize("both", [True, False])
def test_a_kernel_that_names_fp8_must_cast_both_operands(both):
    def gemm(a, cast_a, b, cast_b):
        if cast_a.quantizes:
            return hidden.casting_inside(a, cast_a, b, cast_b)
        wide, out = [t.float().contiguous() for t in (a, b)], a.new_empty(len(a), len(b))
        scales = [t.abs().max() / 448 for t in wide]
        cast_and_multiply[(len(a) // 64,)](*wide, *scales, out, *b.shape, both)
        return out

    config = config_of(hidden.step("x", gemm=gemm), "train_step", variant="unprobed")
    (finding,) = findings_of(structure, config)
    assert [p.rpartition("with ")[2] for p in finding.problems] == ["weight unquantised"] * (
        not both
    )
