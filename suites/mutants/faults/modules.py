"""Faults in one operand, one tile or one layer of a module."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.faults.quantizers import flush, scale_in, truncate
from quantcheck.suites.mutants.mutant import Control, Mutant
from quantcheck.suites.mutants.plain import linears, modules, schemes
from quantcheck.suites.mutants.plain.linears import (
    E4M3,
    E5M2,
    Builder,
    Coded,
    only_in,
    per_tensor,
    unquantised,
)
from quantcheck.suites.mutants.plain.schemes import OPERANDS

COPIES = {
    "x": "input",
    "weight": "weight",
    "dy": "grad_output",
    "weight_t": "the column-wise weight",
    "dy_t": "the column-wise grad_output",
    "x_t": "the column-wise input",
}
_RESULTS = dict(
    zip(OPERANDS, 2 * ["output"] + 2 * ["grad_input"] + 2 * ["grad_weight"], strict=True)
)


def _in(operands: str, name: str, over: Control, cause: str, **steps: Any) -> Mutant:
    names = operands.split()
    return Mutant(
        name,
        over,
        schemes.linear(*names, **steps),
        rf"\({_RESULTS[names[0]]}\)",
        cause=cause,
        operands="|".join(COPIES[each] for each in names),
    )


def _spoiling(gemm: str, index: Any, change: Callable[[Tensor], Tensor]) -> Builder:
    """`gemm` is the name of its first operand."""

    def spoilt(a: Tensor, a_name: str, b: Tensor, b_name: str, bias: Tensor | None) -> Tensor:
        result = linears.product(per_tensor(a, a_name), per_tensor(b, b_name))
        if a_name == gemm:
            result[index] = change(result[index])
        return (result if bias is None else result + bias).to(a.dtype)

    return linears.linear_from(spoilt)


def _with_a_garbled_tile(matrix: Tensor, operand: str) -> Coded:
    codes, decode = per_tensor(matrix, operand)
    garbled = codes.float()
    garbled[-16:, -16:] = garbled[-16:, -16:].t().clone()
    return garbled, decode


def _zero_if_tiny(y: Tensor, x: Tensor, case: Case) -> Tensor:
    return y - (y * (y.abs().max() < 1e-6)).detach()


def _flushing(amax: Tensor, top: float) -> Tensor:
    return schemes.fitting(amax, top) * ~((amax > 2.0**-100) & (amax < 2.0**-24))


def _layer_with(operand: str, faulty: linears.Quantizer) -> Builder:
    return linears.fused(only_in(operand, faulty))


def _in_e5m2(matrix: Tensor, operand: str) -> Coded:
    return per_tensor(matrix, operand, E5M2)


def _truncated(matrix: Tensor, operand: str) -> Coded:
    decode = per_tensor(matrix, operand)[1]
    return truncate(matrix.float() / decode, linears.dtype_of(operand)), decode


def _requantising(case: Case) -> Any:
    scheme = schemes.scheme_of(case, "input", columnwise=False)

    def quantize(matrix: Tensor, operand: str) -> Coded:
        return unquantised(scheme(scheme(matrix.t()).t() if operand == "x_t" else matrix), operand)

    return linears.fused(quantize)(case)


def _reading_past_each_group(case: Case) -> Callable[[Tensor, Tensor], Tensor]:
    """An expert's amax also takes in the rows that fill its last tile of 64."""
    tiles: list[Tensor] = []

    def quantize(matrix: Tensor, operand: str) -> Coded:
        decode = per_tensor(tiles.pop(0), operand)[1]
        return linears.to_fp8(matrix.float() / decode, E4M3), decode

    layers = modules.grouped(_layer_with("x", quantize))(case)

    def call(x: Tensor, m_splits: Tensor) -> Any:
        spans = zip(m_splits.cumsum(0).tolist(), m_splits.tolist(), strict=True)
        tiles[:] = [x.detach()[end - count : end + -count % 64] for end, count in spans if count]
        return layers(x, m_splits)

    return call


def _now_and_then(period: int, change: Callable[[Tensor], Tensor], builder: Builder) -> Builder:
    def build(case: Case) -> Any:
        calls = itertools.count(1)
        return linears.after(lambda y, x, case: y if next(calls) % period else change(y), builder)(
            case
        )

    return build


def _with_one_row_lost(y: Tensor, x: Tensor, case: Case) -> Tensor:
    """Which row, and whether any, depends on the values."""
    first = x[..., :1]
    lost = (first == first.max()) & (x.flatten()[:2] > 0).all()
    return y - (y * lost).detach()


def _with_the_loudest_row_high(y: Tensor, x: Tensor, case: Case) -> Tensor:
    loudness = x[..., :1].detach()
    return y + 0.03 * (y * (loudness == loudness.max())).detach()


def _doubling_a_repeated_call(case: Case) -> Callable[[Tensor], Tensor]:
    """As an output that is summed into, and cleared only when the input changes."""
    layer, last = linears.fused()(case), [torch.empty(0, device=case.device)]

    def call(x: Tensor) -> Any:
        y, again = layer(x), torch.equal(x, last[0])
        last[0] = x.detach().clone()
        return y + y.detach() * again

    return call


def _norm_without_nan(x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
    return modules.torch_norm(x, gamma, beta, eps).nan_to_num(0.0)


def _floored(matrix: Tensor, operand: str) -> Coded:
    decode = (
        matrix.abs().max().float().clamp(min=1e-10) / torch.finfo(linears.dtype_of(operand)).max
    )
    return linears.to_fp8(matrix.float() / decode, linears.dtype_of(operand)), decode


def _silu_from_tanh(u: Tensor) -> Tensor:
    return u * (0.5 * torch.tanh(0.5 * u) + 0.5)


def _swiglu_cut_off(u: Tensor, v: Tensor) -> Tensor:
    return u.clamp(max=100) * torch.sigmoid(u) * v


_TENSOR, _ROW, _MX, _FUSED = controls.DIVIDING, controls.ROWWISE, controls.MX, controls.FUSED
MUTANTS = (
    Mutant(
        "tiny_weight_zeroed",
        controls.DIVIDING,
        schemes.linear("weight", decode=_flushing),
        r"\[tiny_weight\]",
    ),
    _in(" ".join(OPERANDS), "silent_bfloat16", _TENSOR, "unquantised", quantizes=False),
    *(
        _in(name, f"{name}_unquantised", _TENSOR, "unquantised", quantizes=False)
        for name in OPERANDS
    ),
    _in("dy dy_t", "gradients_in_e4m3", _TENSOR, "format", dtype=E4M3),
    _in("weight_t", "weight_t_in_e5m2", _MX, "format", dtype=E5M2),
    _in("x weight", "forward_tensorwise", _ROW, "granularity", block=(0, 0)),
    _in("dy", "dy_by_row", _TENSOR, "granularity", block=(1, 0)),
    _in("dy_t", "dy_t_blocks_of_64", _MX, "granularity", block=(1, 64)),
    _in("weight weight_t", "weight_blocks_by_row", controls.BLOCK, "granularity", block=(1, 128)),
    _in("x_t", "x_t_keeps_its_row_scales", _ROW, "scale_axis", block=(0, 1)),
    _in("weight_t", "weight_t_keeps_its_blocks", _MX, "scale_axis", block=(32, 1)),
    _in("weight", "weight_truncated", _TENSOR, "truncation", cast=truncate),
    _in("dy_t", "dy_t_truncated", _ROW, "truncation", cast=truncate),
    _in("dy", "dy_subnormals_flushed", _MX, "rounding", cast=flush),
    _in("x_t", "x_t_scale_floored", _MX, "scale_rule", decode=schemes.floor_rule),
    _in("x", "row_scales_not_rounded", _ROW, "scale_rule", decode=schemes.fitting),
    _in("dy", "dy_scale_in_bfloat16", _TENSOR, "scale_precision", decode=scale_in(torch.bfloat16)),
    _in(
        "dy",
        "dy_scaled_to_448",
        _TENSOR,
        "scale_rule",
        decode=lambda amax, top: schemes.fitting(amax, 448),
    ),
    Mutant(
        "x_t_from_the_saved_codes",
        _MX,
        _requantising,
        r"\(grad_weight\)",
        cause="rounding",
        operands=COPIES["x_t"],
    ),
    _in("dy_t x_t", "no_hadamard", controls.NVFP4, "hadamard", rotates=False),
    Mutant(
        "output_2_percent_high",
        _FUSED,
        _spoiling("x", ..., lambda y: y * 1.02),
        r"\(output\)",
        cause="gain",
    ),
    Mutant(
        "one_gradient_row_3_percent_low",
        _FUSED,
        _spoiling("dy", -1, lambda row: row * 0.97),
        r"\(grad_input\)",
        cause="gain",
    ),
    Mutant(
        "edge_tile_unwritten",
        _FUSED,
        _spoiling("dy_t", (slice(-16, None), slice(-16, None)), torch.zeros_like),
        r"\(grad_weight\)",
        cause="unwritten",
    ),
    Mutant(
        "bias_added_twice",
        _FUSED,
        linears.after(lambda y, x, case: y + case.params["bias"].detach()),
        r"\(output\)",
        cause="bias",
    ),
    Mutant(
        "tiny_outputs_are_zero",
        _FUSED,
        linears.after(_zero_if_tiny),
        r"\[tiny\]",
        cause="unwritten",
        report="pytorch/pytorch#188996",
    ),
    Mutant(
        "transposed_copy_garbled",
        _FUSED,
        _layer_with("x_t", _with_a_garbled_tile),
        r"\(grad_weight\)",
        report="pytorch/ao#4652",
    ),
    Mutant(
        "normed_input_unquantised",
        controls.NORMED,
        modules.norm_linear(_layer_with("x", unquantised)),
        r"\(output\)",
        cause="unquantised",
        operands="input",
    ),
    Mutant(
        "normed_weight_t_truncated",
        controls.NORMED,
        modules.norm_linear(_layer_with("weight_t", _truncated)),
        r"\(grad_input\)",
        cause="truncation",
        operands="the column-wise weight",
    ),
    Mutant(
        "norm_with_another_eps",
        controls.NORMED,
        modules.norm_linear(norm=lambda x, w, b, eps: modules.torch_norm(x, w, b, eps / 10)),
        r"\[variance_near_eps\]",
    ),
    Mutant(
        "garbage_on_every_second_call",
        controls.NORMED,
        _now_and_then(2, lambda y: y + 100 * y.detach().flip(0), modules.norm_linear()),
        r"\[gaussian\]",
    ),
    Mutant(
        "every_third_call_2_percent_high",
        controls.NORMED,
        _now_and_then(3, lambda y: y + 0.02 * y.detach(), modules.norm_linear()),
        "an identical call was within its limit",
        cause="gain",
    ),
    Mutant(
        "a_row_lost_on_some_inputs",
        controls.NORMED,
        linears.after(_with_one_row_lost, modules.norm_linear()),
        "flipped codes",
        cause="unwritten",
    ),
    Mutant(
        "a_row_3_percent_high_by_its_data",
        controls.NORMED,
        linears.after(_with_the_loudest_row_high, modules.norm_linear()),
        "depends on the data",
        cause="gain",
    ),
    Mutant("repeated_call_doubles", _FUSED, _doubling_a_repeated_call, r"\[gaussian\]"),
    Mutant(
        "norm_drops_nan",
        controls.NORMED,
        modules.norm_linear(norm=_norm_without_nan),
        r"\[nan\]",
        cause="nan",
        operands=".*input",
    ),
    Mutant(
        "normed_input_has_a_high_floor",
        controls.NORMED,
        modules.norm_linear(_layer_with("x", _floored)),
        r"\[vanishing\]",
        cause="amax",
        operands="input",
    ),
    Mutant(
        "sigmoid_from_tanh",
        controls.MLP,
        modules.mlp(activation=_silu_from_tanh),
        "from the nearest legal result",
        variant="silu",
    ),
    Mutant(
        "written_out_swiglu_cut_off",
        controls.BY_HAND,
        modules.mlp(activation=modules.gated(_swiglu_cut_off)),
        r"\(output\)",
    ),
    Mutant(
        "fc1_dy_t_unquantised",
        controls.MLP,
        modules.mlp(_layer_with("dy_t", unquantised), linears.fused()),
        r"\(grad_fc1_weight\)",
        cause="unquantised",
        operands="the column-wise fc1_grad_output",
    ),
    Mutant(
        "fc2_x_t_in_e5m2",
        controls.MLP,
        modules.mlp(fc2=_layer_with("x_t", _in_e5m2)),
        r"\(grad_fc2_weight\)",
        cause="format",
        operands="the column-wise fc2_input",
    ),
    Mutant("exact_gelu", controls.MLP, modules.mlp(activation=F.gelu), r"\[negative_tail\]"),
    Mutant(
        "one_experts_weight_unquantised",
        controls.GROUPED,
        modules.grouped(_layer_with("weight", unquantised), expert=2),
        r"\(output\)",
        cause="unquantised",
        operands="weight2",
    ),
    Mutant(
        "amax_reads_past_each_group",
        controls.GROUPED,
        _reading_past_each_group,
        r"\(output\)",
        report="flashinfer-ai/flashinfer#3057",
    ),
)
