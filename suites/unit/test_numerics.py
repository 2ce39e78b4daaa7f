"""Correct linears pass however they are written, and planted faults fail on the right tensor."""

import functools

import pytest
import torch

import quantcheck
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.ops.samples import Inputs
from quantcheck.reference_impl.quantizers import nvfp4
from quantcheck.suites.mutants.plain import linears
from quantcheck.suites.mutants.plain.linears import (
    E4M3,
    E5M2,
    after,
    dtype_of,
    fused,
    only_in,
    per_tensor,
    to_fp8,
    unquantised,
)
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects import reference
from suites.unit import helpers, planting
from suites.unit.helpers import assert_passes, check, failures, judge, only, slow

CORRECT = {
    "fused": ("fp8_current", fused),
    "rounding_thrice": ("fp8_current", linears.rounding_thrice),
    "double_precision": ("fp8_current", linears.double_precision),
    "fake_quantised": ("fp8_current", linears.fake_quantised),
    "per_row": ("fp8_rowwise", functools.partial(fused, linears.per_row)),
    "microscaled": ("mxfp8", functools.partial(fused, linears.microscaled)),
}
AFFECTED = {operand: tensor.format("weight") for operand, tensor in planting.SHOWN_BY.items()}
ALL_GEMMS = {"output", "grad_input", "grad_weight"}


def wrong_tensors(row):
    return {c.tensor for c in row.checks if c.name == "numerics" and c.outcome == "failed"}


@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.slow
def test_correct_linears_pass_under_inductor(name):
    recipe, make = CORRECT[name]
    assert_passes(judge(make(), recipe=recipe, mode="default", shapes="dynamic"))


@pytest.mark.parametrize(("name", "seed"), [("rounding_thrice", 1), ("fake_quantised", 1)])
@only("numerics")
def test_ties_that_a_scales_last_bit_decides_after_the_cast(name, seed, monkeypatch):
    """On these inputs, many dequantised values or scaled products are bfloat16 ties."""
    monkeypatch.setattr(
        CellConfig, "inputs", property(lambda t: Inputs(t.op, t.setting, seed=seed))
    )
    assert_passes(judge(CORRECT[name][1]()))


@pytest.mark.parametrize(
    "name", ["fused", *(slow(name) for name in CORRECT if name not in ("fused", "microscaled"))]
)
@only("numerics")
def test_correct_linears_pass_through_hoppers_accumulator(name):
    recipe, make = CORRECT[name]
    row = judge(make(matmul=truncating_matmul), recipe=recipe, generation="sm90")
    assert_passes(row)
    assert check(row, "numerics", "output").limit < 0.2


@only("numerics")
def test_subnormal_operands_lose_more_bits_on_hopper():
    """A float32 output shows it. Limits that ignored it failed an H200 and this model alike."""
    assert_passes(judge(fused(matmul=truncating_matmul), variant="float32", generation="sm90"))


@pytest.mark.slow
def test_hoppers_accumulator_fails_blackwells_limits():
    row = judge(fused(matmul=truncating_matmul), generation="sm100")
    assert wrong_tensors(row) == ALL_GEMMS


@only("numerics")
def test_a_shorter_accumulator_fails_hoppers_limits():
    short = functools.partial(truncating_matmul, fraction_bits=9)
    assert wrong_tensors(judge(fused(matmul=short), generation="sm90")) == ALL_GEMMS


@only("numerics")
def test_a_silent_bfloat16_fallback_scores_one():
    row = judge(fused(unquantised), generation="sm90")
    for tensor in ALL_GEMMS:
        result = check(row, "numerics", tensor)
        assert result.outcome == "failed"
        assert result.value == pytest.approx(1, abs=0.05)
        assert "closer to the unquantised result" in result.detail


@pytest.mark.parametrize("operand", AFFECTED)
@only("numerics")
def test_one_unquantised_operand_fails_its_own_gemm(operand):
    row = judge(fused(only_in(operand, unquantised)), generation="sm90")
    assert wrong_tensors(row) == {AFFECTED[operand]}


@pytest.mark.parametrize("operand", AFFECTED)
@only("numerics")
def test_one_operand_with_double_blocks_fails_its_own_gemm(operand):
    coarse = functools.partial(linears.microscaled, block=64)
    row = judge(fused(only_in(operand, coarse, linears.microscaled)), recipe="mxfp8")
    assert wrong_tensors(row) == {AFFECTED[operand]}


def scaled_by(amax_of, rounded=lambda scale: scale, cast=to_fp8):
    def quantize(matrix, operand):
        scale = rounded(torch.finfo(dtype_of(operand)).max / amax_of(matrix.float()))
        return cast(matrix.float() * scale, dtype_of(operand)), 1 / scale

    return quantize


def amax(matrix):
    return matrix.abs().max().clamp(min=1e-12)


def flushing(values, dtype):
    return to_fp8(values * ~(values.abs() < torch.finfo(dtype).smallest_normal), dtype)


QUANTISER_FAULTS = {
    "amax_without_abs": (scaled_by(lambda m: m.max().clamp(min=1e-12)), "negative_peak_first"),
    "amax_misses_the_last": (scaled_by(lambda m: amax(m.flatten()[:-1])), "peak_last"),
    "amax_misses_the_first": (scaled_by(lambda m: amax(m.flatten()[1:])), "peak_first"),
    "no_guard_for_zero": (scaled_by(lambda m: m.abs().max()), "zero_input"),
    "large_floor": (scaled_by(lambda m: amax(m).clamp(min=1e-6)), "tiny"),
    "bfloat16_scale": (scaled_by(amax, lambda s: s.bfloat16().float()), "gaussian"),
    "ties_away": (scaled_by(amax, cast=lambda v, d: to_fp8(v * (1 + 2**-20), d)), "ties"),
    "flushes_subnormals": (scaled_by(amax, cast=flushing), "subnormals"),
    "launders_nan": (
        lambda m, name: per_tensor(m.nan_to_num(0.0, torch.inf, -torch.inf), name),
        "nan",
    ),
    "wrong_format": (functools.partial(per_tensor, dtype=E5M2), "gaussian"),
}


@pytest.mark.parametrize("fault", QUANTISER_FAULTS)
@pytest.mark.slow
@only("numerics")
def test_quantiser_faults_show_through_a_gemm_under_hoppers_limits(fault, monkeypatch):
    monkeypatch.setattr("quantcheck.harness.judge.outcomes._PROBLEMS_SHOWN", 100)
    quantize, family = QUANTISER_FAULTS[fault]
    assert f"{family}]" in failures(judge(fused(quantize), generation="sm90"))["numerics (output)"]


def dequantising(quantize):
    def call(x):
        codes, decode = quantize(x, "x")
        return codes.float() * decode

    return lambda case: call


def spoil(index, change):
    def changed(y, x, case):
        mask = torch.zeros_like(y, dtype=torch.bool)
        mask[index] = True
        return y + torch.where(mask, change(y) - y, 0).detach()

    return after(changed)


@pytest.mark.parametrize(
    ("builder", "words"),
    [
        (spoil((..., 7), lambda y: y * 1.03), "column 7"),
        (spoil((3, 5), lambda y: y * 0), "[gaussian]"),
        (spoil((3, 5), lambda y: y * torch.nan), "at [3, 5]"),
    ],
    ids=["column", "element", "nan"],
)
@only("numerics")
def test_local_faults_in_the_output(builder, words):
    row = judge(builder, generation="sm90")
    assert wrong_tensors(row) == {"output"}
    assert words in failures(row)["numerics (output)"]


@pytest.mark.slow
def test_the_two_mx_scale_rules_are_told_apart():
    assert wrong_tensors(judge(fused(linears.microscaled), recipe="mxfp8_floor")) == ALL_GEMMS


@only("numerics")
def test_a_missing_gradient():
    def builder(case):
        bias = case.params["bias"].detach()
        return fused()(type("Case", (), {"params": {**case.params, "bias": bias}}))

    assert "saw None" in failures(judge(builder))["numerics (grad_bias)"]


@only("numerics")
def test_a_view_may_be_refused_but_not_misread():
    def refusing(case):
        def call(x):
            assert x.is_contiguous()
            return dequantising(per_tensor)(case)(x)

        return call

    def misreading(case):
        return lambda x: dequantising(per_tensor)(case)(x.as_strided(x.shape, (x.shape[1], 1)))

    row = judge(refusing, "quantize", shapes="static")
    assert_passes(row)
    assert "refuses sliced inputs (AssertionError" in check(row, "numerics", "output").detail
    detail = failures(judge(misreading, "quantize", shapes="static"))["numerics (output)"]
    assert [line.split()[0] for line in detail.splitlines()] == ["[transposed]", "[sliced]"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q: q._replace(scales=(q.scales.view(torch.uint8) + 1)), "scales are wrong"),
        (lambda q: q._replace(data=q.data.view(torch.uint8).flip(1)), "codes are wrong"),
        (lambda q: q._replace(data=q.data.float()), "expected torch.float8_e4m3fn"),
        (lambda q: q._replace(scales=q.scales[1:]), "expected shape (192, 4)"),
        (lambda q: q._replace(scales=1.0), "Quantized.scales: expected a tensor"),
    ],
    ids=["scales", "codes", "dtype", "shape", "number"],
)
@only("numerics")
def test_bytes_are_compared(change, words):
    builder = after(lambda result, x, case: change(result), reference.quantize)
    assert words in failures(judge(builder, "quantize", "mxfp8"))["numerics (output)"]


def test_bytes_of_a_plain_quantiser_pass():
    assert_passes(
        judge(lambda case: lambda x: quantcheck.Quantized(*per_tensor(x, "x")), "quantize")
    )


def same_draws(values):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(values.shape, generator=generator).to(values.device)


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        (lambda values: torch.full_like(values, 0.5), "the mean of 24 calls"),
        (same_draws, "the mean of 24 calls"),
        (
            lambda values: torch.rand(values.shape, device=values.device) * 0.8,
            "the mean of 24 calls",
        ),
    ],
    ids=["nearest", "same_draws", "biased"],
)
@pytest.mark.parametrize("op", ["quantize", slow("linear")])
@only("numerics")
def test_faults_in_stochastic_rounding(noise, words, op, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", noise)
    variant = "grad_output" if op == "quantize" else "base"
    row = judge(
        reference.quantize if op == "quantize" else reference.module, op, "nvfp4", variant=variant
    )
    assert wrong_tensors(row) == ({"output"} if op == "quantize" else {"grad_input", "grad_weight"})
    assert all(words in detail for title, detail in failures(row).items() if "numerics" in title)


@pytest.mark.parametrize(
    ("noise", "lines"),
    [
        (lambda t: torch.rand(len(t), t.shape[1] // 4).repeat_interleave(4, dim=1), []),
        (lambda t: torch.rand(len(t), 1).expand_as(t), ["row"]),
        (lambda t: torch.rand(t.shape[1]).expand_as(t), ["column"]),
    ],
)
@only("numerics")
def test_only_a_few_neighbours_may_share_a_random_number(noise, lines, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", noise)
    row = judge(reference.quantize, "quantize", "nvfp4", variant="grad_output")
    details = " ".join(failures(row).values())
    assert [each for each in ("row", "column") if f"sums of each {each}" in details] == lines
    assert bool(details) == bool(lines)


@pytest.mark.slow
def test_an_unquantised_gradient_has_the_right_mean_but_no_variance(monkeypatch):
    from quantcheck.reference_impl import gemm

    real = nvfp4.NVFP4Quantizer.rowwise

    def averaged(a, b, dtype, **options):
        if not a.quantizer.stochastic:
            return gemm.gemm(a, b, dtype, **options)
        return (a.source.float() @ b.dequantize().t()).to(dtype)

    def remembering(self, matrix):
        result = real(self, matrix)
        object.__setattr__(result, "source", matrix)
        return result

    monkeypatch.setattr(nvfp4.NVFP4Quantizer, "rowwise", remembering)
    monkeypatch.setattr("quantcheck.reference_impl.modules.layer.gemm", averaged)
    assert (
        "24 calls scatter by 0,"
        in failures(judge(reference.module, recipe="nvfp4"))["numerics (grad_input)"]
    )


@pytest.mark.slow
def test_nvfp4_in_another_order_of_operations_breaks_ties_block_by_block(monkeypatch):
    monkeypatch.setattr(nvfp4.NVFP4Quantizer, "rowwise", planting.nvfp4_in_another_order)
    for variant in ("base", "nearest_rounding"):
        assert_passes(judge(reference.module, recipe="nvfp4", variant=variant))


@pytest.mark.parametrize("tensor_amax", ["finite", "infinite"])
def test_an_infinity_may_saturate_its_nvfp4_block(tensor_amax):
    def call(x):
        x = x.float().nan_to_num(0.0, torch.inf, -torch.inf)
        amax = nvfp4.block_amax(x, (1, 16))
        top = amax.max() if tensor_amax == "infinite" else x.nan_to_num(0.0, 0.0, 0.0).abs().max()
        encode = torch.where((top == 0) | top.isinf(), 1.0, 2688 / top)
        decode = to_fp8(amax / 6 * encode, E4M3).float() / encode
        codes = nvfp4.to_e2m1(nvfp4.scale_blocks(x, (1 / decode).clamp(max=1e38), (1, 16)))
        return nvfp4.scale_blocks(nvfp4.from_e2m1(codes), decode, (1, 16))

    judged = functools.partial(
        helpers.wrong_tensors, op="quantize", recipe="nvfp4", family="infinity"
    )
    assert not judged(lambda case: call)
    assert judged(lambda case: lambda x: torch.zeros(x.shape, device=x.device))


@only("numerics")
def test_a_nan_swallowed_in_the_gradient():
    swallowing = only_in("dy", lambda matrix, name: per_tensor(matrix.nan_to_num(), name))
    detail = failures(judge(fused(swallowing)))["numerics (grad_input)"]
    assert detail.startswith("[nan_gradient]")


@only("numerics")
def test_an_accident_on_a_view_is_no_refusal():
    builder = after(lambda y, x, case: y if x.is_contiguous() else {}["oops"])
    assert "[transposed] expected a result, saw KeyError" in judge(builder, shapes="static").reason


@pytest.mark.slow
def test_current_scaling_is_not_delayed_scaling():
    assert wrong_tensors(judge(fused(), recipe="fp8_delayed")) == ALL_GEMMS
