"""torch's scaled and grouped GEMMs inside `quantcheck.simulate`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.torch_version import TorchVersion

import quantcheck
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
Kind, SWIZZLED, PLAIN = F.ScalingType, F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE
ONE = torch.ones(())
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def codes(*shape, dtype=E4M3):
    if dtype == FP4:
        return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8).view(FP4)
    return torch.randn(shape).to(dtype)


def values(matrix):
    if matrix.dtype != FP4:
        return matrix.double()
    packed = matrix.view(torch.uint8).long()
    return FP4_VALUES[torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2)]


def block_scales(rows, blocks, dtype=torch.float32):
    return (2 ** torch.randint(-3, 3, (rows, blocks)).float()).to(dtype)


def decoded(matrix, scales):
    plain = values(matrix)
    return plain * scales.double().repeat_interleave(plain.shape[1] // scales.shape[1], 1)


def swizzled(scales):
    """By the index formula in cuBLAS's manual. The padding is NaN, which nothing may read."""
    rows, blocks = scales.shape
    across = -(-blocks // 4)
    flat = torch.full((-(-rows // 128) * across * 512,), 255, dtype=torch.uint8)
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * across + block // 4
    flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scales.view(torch.uint8)
    return flat.view(scales.dtype)


def assert_near(got, wanted, share=1e-5):
    assert got.shape == wanted.shape
    assert (got.double() - wanted).norm() <= share * wanted.norm()


@pytest.mark.parametrize(("generation", "step"), [("sm89", 16), ("sm90", 32)])
@pytest.mark.parametrize("fast", [False, True])
def test_a_short_sum_is_promoted_every_128_products_unless_it_is_fast(generation, step, fast):
    a, b, bias = codes(5, 400), codes(48, 400), torch.randn(48).bfloat16()
    of_a, of_b = torch.rand(5, 1), torch.rand(1, 48)
    with quantcheck.simulate(generation):
        plain = torch._scaled_mm(a, b.t(), ONE, ONE, None, None, torch.float32, fast)
        whole = torch._scaled_mm(a, b.t(), of_a, of_b, bias, None, torch.bfloat16, fast)
    sums = truncating_matmul(a, b, step=step, promote_every=None if fast else 128)
    assert torch.equal(plain, sums)
    assert torch.equal(whole, (sums * (of_a * of_b) + bias).bfloat16())


@pytest.mark.parametrize(("release", "wanted"), [("2.13.0", 256), ("2.14.0", 128)])
def test_an_fp8_result_saturates_and_is_scaled_where_torch_does_that(release, wanted, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(release))
    a, out = torch.full((16, 16), 4.0).to(E4M3), torch.empty(0, dtype=E4M3)
    with quantcheck.simulate("sm90"):
        halved = torch._scaled_mm(a, a.t(), ONE, ONE, scale_result=ONE / 2)
        torch._scaled_mm(a, a.t(), ONE, ONE * 4, out=out)
    assert (halved.float().unique().tolist(), out.float().unique().tolist()) == ([wanted], [448])


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("heights", [(1, 1), (1, 128), (128, 1)])
def test_128_blocks(heights, named):
    matrices = codes(256, 384), codes(128, 384)
    scales = [block_scales(len(m) // h, 3) for m, h in zip(matrices, heights, strict=True)]
    kinds = [Kind.BlockWise1x128 if h == 1 else Kind.BlockWise128x128 for h in heights]
    laid = [
        s.t().contiguous().t() if h == 1 else F.pad(s, (0, 1)).t() if named else s
        for s, h in zip(scales, heights, strict=True)
    ]
    a, b = matrices[0], matrices[1].t()
    with quantcheck.simulate("sm90"):
        if named:
            got = F.scaled_mm(
                a, b, laid[0], kinds[0], laid[1], kinds[1], output_dtype=torch.float32
            )
        else:
            got = torch._scaled_mm(a, b, laid[0], laid[1].t(), out_dtype=torch.float32)
    first, second = (
        decoded(m, s.repeat_interleave(h, 0))
        for m, s, h in zip(matrices, scales, heights, strict=True)
    )
    assert_near(got, first @ second.t(), share=1e-3)


MICROSCALED = {
    "mxfp8": (E4M3, E8M0, Kind.BlockWise1x32, 32),
    "mxfp4": (FP4, E8M0, Kind.BlockWise1x32, 32),
    "nvfp4": (FP4, E4M3, Kind.BlockWise1x16, 16),
}


@pytest.mark.parametrize(
    ("generation", "name"),
    [*itertools.product(["sm100"], MICROSCALED), ("sm120", "nvfp4"), ("gfx950", "mxfp8")],
)
def test_microscaled_operands_in_the_targets_layout(generation, name):
    dtype, scale_dtype, kind, block = MICROSCALED[name]
    length, on_amd = (384, True) if generation == "gfx950" else (352, False)
    a, b = codes(160, length, dtype=dtype), codes(32, length, dtype=dtype)
    of_a, of_b = (block_scales(len(each), length // block, scale_dtype) for each in (a, b))
    first, second = (each if on_amd else swizzled(each) for each in (of_a, of_b))
    swizzle, wanted = PLAIN if on_amd else SWIZZLED, decoded(a, of_a) @ decoded(b, of_b).t()
    with quantcheck.simulate(generation):
        implied = torch._scaled_mm(a, b.t(), first, second, out_dtype=torch.bfloat16)
        if name == "nvfp4":
            first, second, kind = [first, ONE * 4], [second, ONE / 4], [kind, Kind.TensorWise]
            swizzle = [swizzle, PLAIN]
        named = F.scaled_mm(a, b.t(), first, kind, second, kind, swizzle, swizzle)
    assert torch.equal(implied, named)
    assert_near(named, wanted, share=2**-8)


@pytest.mark.parametrize(
    ("generation", "change", "words"),
    [
        ("sm80", {}, "sm80 cannot multiply"),
        ("gfx942", {}, "gfx942 cannot multiply torch.float8_e4m3fn"),
        ("sm90", {"mat2": codes(32, 32)}, "must be column-major"),
        ("sm90", {"bias": torch.ones(32)}, "takes no bias"),
        ("sm90", dict.fromkeys(("scale_a", "scale_b"), torch.ones(512).to(E8M0)), "no MXFP8"),
    ],
)
def test_what_cuda_refuses(generation, change, words):
    usual = {"mat2": codes(32, 32).t(), "scale_a": ONE, "scale_b": ONE, "out_dtype": torch.float32}
    with quantcheck.simulate(generation), pytest.raises(RuntimeError, match=words):
        torch._scaled_mm(codes(32, 32), **usual | change)


ENDS = [32, 32, 192]
OFFSETS = torch.tensor(ENDS, dtype=torch.int32)
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]


def grouped(form, dtype):
    """The operands, each group's part of them, and the way to join the groups' results."""
    if form == "rows":
        a, b = codes(192, 64, dtype=dtype), codes(3, 48, 64, dtype=dtype)
        return a, b, [(a[span], each) for span, each in zip(SPANS, b, strict=True)], torch.cat
    if form == "columns":
        a, b = codes(3, 48, 64, dtype=dtype), codes(192, 64, dtype=dtype)
        return a, b, [(each, b[span]) for span, each in zip(SPANS, a, strict=True)], torch.hstack
    if form == "batch":
        a, b = codes(3, 48, 64, dtype=dtype), codes(3, 16, 64, dtype=dtype)
        return a, b, list(zip(a, b, strict=True)), torch.stack
    a, b = codes(48, 192, dtype=dtype), codes(16, 192, dtype=dtype)
    spans = [slice(s.start // 2, s.stop // 2) for s in SPANS] if dtype == FP4 else SPANS
    return a, b, [(a[:, span], b[:, span]) for span in spans], torch.stack


@pytest.mark.parametrize("form", ["rows", "columns", "sum", "batch"])
def test_grouped_gemms_equal_a_gemm_for_each_group(form):
    a, b, groups, join = grouped(form, E4M3)
    offsets = None if form == "batch" else OFFSETS
    scales = [(torch.rand(len(x)), torch.rand(len(y))) for x, y in groups]
    of_a, of_b = (
        (torch.stack if whole.dim() == 3 else torch.cat)(side)
        for whole, side in zip((a, b), zip(*scales, strict=True), strict=True)
    )
    with quantcheck.simulate("sm90"):
        scaled = torch._scaled_grouped_mm(a, b.mT, of_a, of_b, offsets)
        plain = torch._grouped_mm(a.bfloat16(), b.bfloat16().mT, offsets)
    sums = [truncating_matmul(x, y, promote_every=128) for x, y in groups]
    wanted = join([s * torch.outer(*pair) for s, pair in zip(sums, scales, strict=True)])
    assert torch.equal(scaled, wanted.bfloat16())
    assert_near(plain, join([values(x) @ values(y).t() for x, y in groups]), share=2**-8)


@pytest.mark.parametrize("name", MICROSCALED)
@pytest.mark.parametrize("form", ["rows", "sum"])
def test_each_groups_block_scales_are_swizzled_apart(form, name):
    dtype, scale_dtype, kind, block = MICROSCALED[name]
    a, b, groups, join = grouped(form, dtype)
    scales = [
        [block_scales(len(each), values(each).shape[1] // block, scale_dtype) for each in group]
        for group in groups
    ]
    first, second = (
        torch.cat([swizzled(s).view(torch.uint8) for s in side]).view(scale_dtype)
        for side in zip(*scales, strict=True)
    )
    first, second = first.view(-1, 4), second.view(3, -1) if form == "rows" else second.view(-1, 4)
    factors, swizzle = torch.ones(3), SWIZZLED
    if name == "nvfp4":
        factors, kind, swizzle = torch.rand(3), [kind, Kind.TensorWise], [SWIZZLED, PLAIN]
        first, second = [first, factors], [second, torch.ones(3)]
    with quantcheck.simulate("sm100"):
        got = F.scaled_grouped_mm(
            a, b.mT, first, kind, second, kind, swizzle, swizzle, offs=OFFSETS
        )
    wanted = [
        factor * decoded(x, p) @ decoded(y, q).t() if p.shape[1] else torch.zeros(len(x), len(y))
        for (x, y), (p, q), factor in zip(groups, scales, factors, strict=True)
    ]
    assert_near(got, join(wanted), share=2**-8)


def test_offsets_that_a_gpu_would_assert_on_and_rows_that_it_leaves():
    a, b, _, _ = grouped("sum", torch.bfloat16)
    with quantcheck.simulate("sm90"):
        for ends, words in (([4, 192], "16-byte boundary"), ([64, 32], "must rise")):
            with pytest.raises(RuntimeError, match=words):
                torch._grouped_mm(a, b.t(), torch.tensor(ends, dtype=torch.int32))
        short = torch._grouped_mm(a, b.t()[None], torch.tensor([40], dtype=torch.int32))
    assert short.isnan().all(dim=1).tolist() == [False] * 40 + [True] * 8


class Boxed(torch.Tensor):
    """A subclass without storage, which the compiler does not know."""

    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        box.held = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(getattr(each, "held", each) for each in args), **kwargs or {})


def test_a_gemm_inside_a_subclass_or_a_branch():
    def multiply(x, y):
        return torch._scaled_mm(x, y.t(), ONE, ONE, out_dtype=torch.float32, use_fast_accum=True)

    a, b = codes(16, 256), codes(16, 256)
    with quantcheck.simulate("sm90"):
        boxed = multiply(Boxed(a), Boxed(b))
        branched = torch.cond(ONE > 0, multiply, lambda x, y: multiply(y, x), (a, b))
    assert torch.equal(boxed, truncating_matmul(a, b))
    assert torch.equal(branched, boxed)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_gemm_is_simulated_too(backend):
    def call(x, y):
        one = torch.ones((), device=x.device)
        return torch._scaled_mm(x, y.t(), one, one, out_dtype=torch.float32, use_fast_accum=True)

    a, b = codes(16, 256), codes(16, 256)
    with quantcheck.simulate("sm90"):
        got = torch.compile(call, backend=backend, fullgraph=True)(a, b)
    assert torch.equal(got, truncating_matmul(a, b))


def test_a_plain_bfloat16_product_keeps_subnormals():
    with quantcheck.simulate("sm90"):
        large, subnormal = (torch.full((64, 256), 2.0**n).bfloat16() for n in (20, -127))
        for result in large @ subnormal.t(), F.linear(large, subnormal, subnormal[0, :64]):
            assert result.dtype == torch.bfloat16
            assert (result == 2.0**-99).all()
