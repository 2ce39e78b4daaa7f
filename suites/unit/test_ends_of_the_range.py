"""The smallest and the largest scales, and NaN in a chain."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from quantcheck import Quantized, declare_recipe
from quantcheck.harness.ops.inputs import patterns
from quantcheck.harness.ops.inputs.families import FOR_QUANTISERS
from quantcheck.harness.oracle.attention import AttentionExpectation, Segment
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.scales import Freedoms
from quantcheck.harness.spec.formats import BFLOAT16
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.suites.mutants.plain import linears, modules, schemes
from quantcheck.suites.subjects import reference
from suites.unit.helpers import wrong_tensors

E4M3 = linears.E4M3
_BLOCK = {"format": "e4m3", "scale": "amax", "block": (1, 32)}
_FP4 = {"format": "e2m1", "scale": "mx_ceil", "block": (1, 32)}
BLOCK_AMAX = declare_recipe("block_amax", input=_BLOCK, weight=_BLOCK)
MXFP4 = declare_recipe("mxfp4", input=_FP4, weight=_FP4)


@pytest.mark.parametrize(
    ("recipe", "smallest"),
    [(RECIPES["mxfp8"], -127), (RECIPES["mxfp8_floor"], -127), (MXFP4, -127), (BLOCK_AMAX, -128)],
)
def test_the_bottom_reaches_the_smallest_scale_in_both_copies(recipe, smallest):
    (family,) = (each for each in FOR_QUANTISERS if each.name == "bottom")
    x = family.input(patterns.Canvas(192, 128, recipe.input, BFLOAT16, torch.Generator()))
    assert x[x != 0].abs().min() >= 2.0**-126
    for columnwise in (False, True):
        scales = Operand(x, recipe.input, columnwise=columnwise).quantize(Freedoms()).scales
        assert scales.min() == 2.0**smallest
        assert scales.max() > 2.0**-126


def in_blocks(decode_of, as_bytes=True):
    def call(x):
        blocks = x.float().unflatten(-1, (-1, 32))
        decode = decode_of(blocks.abs().amax(dim=-1, keepdim=True))
        codes = linears.to_fp8(blocks / decode, E4M3)
        if as_bytes:
            return Quantized(codes.flatten(-2), decode[..., 0])
        return (codes.float() * decode).flatten(-2)

    return lambda case: call


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize(
    "decode_of",
    [
        lambda amax: amax / 448,
        lambda amax: amax * (1 / 448),
        lambda amax: (amax / 448).clamp(min=torch.finfo(torch.float32).tiny),
        lambda amax: 1 / (448 / amax).clamp(max=torch.finfo(torch.float32).max),
        lambda amax: 1 / (448 / amax).nan_to_num(posinf=torch.finfo(torch.bfloat16).max),
        lambda amax: amax.clamp(min=1e-12) / 448,
    ],
)
def test_each_guard_against_an_overflowing_scale_passes(decode_of, as_bytes):
    builder = in_blocks(decode_of, as_bytes)
    assert not wrong_tensors(builder, "quantize", BLOCK_AMAX, family="bottom")


def test_a_lost_block_does_not_pass_as_a_floor_on_amax():
    builder = in_blocks(lambda amax: torch.where(amax < 2.0**-119, 1.0, amax / 448), False)
    assert wrong_tensors(builder, "quantize", BLOCK_AMAX, family="bottom")


@pytest.mark.parametrize(
    ("scale", "legal"), [(1 / 448, True), (3e-7, True), (torch.inf, False), (torch.nan, False)]
)
def test_a_block_of_zeros_may_have_any_finite_scale(scale, legal):
    def builder(case):
        def call(x):
            data, scales = in_blocks(lambda amax: torch.where(amax == 0, 1.0, amax / 448))(case)(x)
            zeros = (x.unflatten(-1, (-1, 32)) == 0).all(dim=-1)
            return Quantized(data, scales.masked_fill(zeros, scale))

        return call

    assert bool(wrong_tensors(builder, "quantize", BLOCK_AMAX, family="holes")) != legal


def test_torchaos_nvfp4_rule_keeps_the_smallest_values_apart():
    x = torch.tensor([[1.0, 6.0] * 8], dtype=torch.float64) * 2.0**-122
    for legal in Operand(x, RECIPES["nvfp4_torchao"].input).legal():
        assert legal.freedoms.amax_floor or torch.allclose(legal.values, x, rtol=0.1, atol=0)


@pytest.mark.parametrize("family", ["nan", "nan_gradient", "vanishing"])
@pytest.mark.parametrize(
    ("builder", "recipe"),
    [
        (modules.norm_linear(), "fp8_current"),  # a NaN amax, and a floor
        (reference.module, "fp8_current"),  # neither
        (modules.norm_linear(schemes.linear()), "mxfp8"),
    ],
)
def test_a_chain_follows_each_way_with_nan_and_a_small_amax(builder, recipe, family):
    assert not wrong_tensors(builder, "layernorm_linear", recipe, family=family)


def test_a_chains_nan_may_neither_vanish_nor_spread_beyond_its_scale():
    judged = functools.partial(wrong_tensors, op="layernorm_linear", recipe="mxfp8", family="nan")
    for change in (lambda y, x, case: y.nan_to_num(0.0), lambda y, x, case: y + 0 * y.sum()):
        builder = linears.after(change, modules.norm_linear(schemes.linear()))
        assert "nan" in judged(builder, only=["output"])["output"].problem


@pytest.mark.parametrize("variant", ["relu", "clamped_swiglu"])
def test_a_kink_may_block_a_nans_gradient_or_pass_it(variant):
    builder = modules.mlp(schemes.linear())
    assert not wrong_tensors(builder, "layernorm_mlp", "mxfp8", variant, family="nan")


@pytest.mark.parametrize(("zero_below", "is_legal"), [(2.0**-126, True), (2.0**-125, False)])
def test_an_emulation_in_bfloat16_may_lose_its_subnormals_as_a_cpu_does(zero_below, is_legal):
    def builder(case):
        def call(x):
            weight = case.params["weight"].float()
            decode = weight.abs().amax(dim=1, keepdim=True) / 127
            held = ((weight / decode).round() * decode).bfloat16().float()
            held = held.masked_fill(held.abs() < zero_below, 0.0)
            return F.linear(x.float(), held, case.params["bias"].float()).bfloat16()

        return call

    int8 = {"format": "int8", "scale": "amax", "block": "row"}
    recipe = declare_recipe("mine", input="unquantised", weight=int8)
    assert bool(wrong_tensors(builder, "linear", recipe, family="bottom_weight")) != is_legal


@pytest.mark.parametrize(("zero_below", "is_legal"), [(2.0**-126, True), (2.0**-125, False)])
def test_it_may_lose_them_while_each_row_breaks_its_ties_in_its_own_way(zero_below, is_legal):
    def held(matrix):
        decode = matrix.float().abs().amax(dim=-1, keepdim=True) / 448
        codes = (matrix / decode).clamp(-448, 448).to(torch.float8_e4m3fn)
        values = (codes.float() * decode).bfloat16().float()
        return values.masked_fill(values.abs() < zero_below, 0.0)

    def builder(case):
        weight, bias = case.params["weight"], case.params["bias"]
        return lambda x: F.linear(held(x), held(weight), bias.float()).bfloat16()

    rows = {"format": "e4m3", "scale": "amax", "block": "row"}
    recipe = declare_recipe("mine", input=rows, weight=rows)
    assert bool(wrong_tensors(builder, "linear", recipe, family="bottom")) != is_legal


@pytest.mark.parametrize(("exponent", "may_vanish"), [(-120, True), (-115, False)])
def test_a_term_of_attention_may_vanish_only_where_its_scaled_weight_does(exponent, may_vanish):
    query, keys, values = (torch.zeros(1, rows, 16, dtype=torch.float64) for rows in (1, 2, 2))
    query[0, 0, 0], keys[0, 1, 0], values[0, 1] = 4, round(exponent * math.log(2)), 2**-8
    expectation = AttentionExpectation([Segment(query, keys, values)], False, BFLOAT16)
    assert (not expectation.judge([torch.zeros(1, 1, 16)]).problem) == may_vanish
