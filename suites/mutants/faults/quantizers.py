"""Faults in a quantiser's own arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case, Quantized
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Control, Mutant
from quantcheck.suites.mutants.plain import linears, schemes
from quantcheck.suites.mutants.plain.linears import E4M3, E5M2, Builder
from quantcheck.suites.mutants.plain.schemes import amax, fitting, to_nearest


def truncate(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    assert dtype is not None
    nearest = linears.to_fp8(scaled, dtype)
    went_up = nearest.float().abs() > scaled.abs()
    return (nearest.view(torch.uint8) - went_up.byte()).view(dtype).float()


def ties_away(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    return to_nearest(scaled * (1 + 2**-20), dtype)


def flush(scaled: Tensor, dtype: Any) -> Tensor:
    return to_nearest(scaled * ~(scaled.abs() < torch.finfo(dtype).smallest_normal), dtype)


def _unclamped(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    return torch.where(scaled.abs() > 464, torch.nan, to_nearest(scaled, dtype))


def scale_in(dtype: torch.dtype) -> Callable[[Tensor, float], Tensor]:
    return lambda amax, top: 1 / (1 / fitting(amax, top)).to(dtype).float()


def _unguarded(amax: Tensor, top: float) -> Tensor:
    return torch.where(amax == 0, torch.nan, amax / top)  # as 0 * (top / 0) is


def _with_no_largest_scale(x: Tensor) -> Tensor:
    largest = x.abs().max().float()
    scale = torch.where(largest == 0, 1.0, 448 / largest)
    return linears.to_fp8(x.float() * scale, E4M3).float() / scale


def _without_the_smallest_scale(amax: Tensor, top: float) -> Tensor:
    """As a byte of 0 becomes when it is shifted into a float32's exponent."""
    return schemes.floor_rule(amax, top) * (amax / 256 >= 2.0**-126).logical_or(amax.isnan())


def _through_a_square(blocks: Tensor) -> Tensor:
    return torch.where(amax(blocks) > 1, amax(blocks.square()).sqrt(), amax(blocks))


def _skipping_the_last(blocks: Tensor) -> Tensor:
    return blocks.flatten()[:-1].abs().max()


def _skipping_a_partial_tile(blocks: Tensor) -> Tensor:
    return blocks.flatten()[: blocks.numel() // 4096 * 4096].abs().max()


def _flush_codes(scaled: Tensor, dtype: Any) -> Tensor:
    return flush(to_nearest(scaled, dtype), dtype)


def _clamping_nan(x: Tensor) -> Quantized:
    """As `tl.clamp` does by default."""
    codes, decode = linears.per_row(torch.where(x.isnan(), 0.0, x), "x")
    return Quantized(torch.where(x.isnan(), -448.0, codes.float()).to(E4M3), decode)


def _on(change: Callable[[Tensor], Tensor]) -> Builder:
    def build(case: Case) -> Callable[[Tensor], Any]:
        quantize = controls.TENSOR_CAST.build(case)
        return lambda x: quantize(change(x))

    return build


def _ignoring_strides(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1))


def _with_short_offsets(x: Tensor) -> Tensor:
    """As 32-bit offsets do past two billion elements."""
    return x.flatten()[torch.arange(x.numel(), device=x.device).short().long()].view(x.shape)


def _repeating_a_scale(case: Case) -> Callable[[Tensor], Quantized]:
    def call(x: Tensor) -> Quantized:
        codes, decode = linears.per_row(x, "x")
        return Quantized(codes, torch.cat([decode[:-1], decode[-2:-1]]))

    return call


def _fault(name: str, over: Control, family: str, cause: str | None, **steps: Any) -> Mutant:
    where = {key: steps.pop(key) for key in ("report", "variant") if key in steps}
    build, operands = schemes.quantizer(**steps), "(the column-wise )?(input|weight|grad_output)"
    return Mutant(name, over, build, rf"\[{family}", cause=cause, operands=operands, **where)


_TENSOR, _MX, _NVFP4 = controls.TENSOR_CAST, controls.MX_CAST, controls.NVFP4_CAST
MUTANTS = (
    _fault("cast_does_nothing", _TENSOR, "gaussian", "unquantised", quantizes=False),
    _fault("cast_to_e5m2", _TENSOR, "gaussian", "format", dtype=E5M2),
    _fault(
        "gradient_cast_to_e4m3", _TENSOR, "gaussian", "format", dtype=E4M3, variant="grad_output"
    ),
    _fault("cast_truncates", _MX, "gaussian", "truncation", cast=truncate),
    _fault("ties_away_from_zero", _MX, "ties", "rounding", cast=ties_away),
    _fault("subnormals_flushed", _TENSOR, "subnormals", "rounding", cast=flush),
    _fault(
        "overflow_to_nan",
        controls.MX_FLOOR_CAST,
        "gaussian",
        "saturation",
        cast=_unclamped,
        report="pytorch/pytorch#178817",
    ),
    _fault(
        "scale_in_bfloat16",
        _TENSOR,
        "gaussian",
        "scale_precision",
        decode=scale_in(torch.bfloat16),
        report="pytorch/pytorch#136181",
    ),
    _fault(
        "scale_in_float16",
        _TENSOR,
        "holes",
        "scale_precision",
        decode=scale_in(torch.float16),
        variant="float16",
        report="pytorch/ao#1766",
    ),
    _fault("mx_scale_floored", _MX, "gaussian", "scale_rule", decode=schemes.floor_rule),
    _fault("mx_scale_not_e8m0", _MX, "gaussian", "scale_rule", decode=fitting),
    _fault("mx_blocks_of_16", _MX, "far_apart_blocks", "granularity", block=(1, 16)),
    _fault(
        "mx_columns_by_row", _MX, "far_apart", "scale_axis", block=(32, 1), variant="columnwise"
    ),
    Mutant(
        "second_copy_from_the_first",
        controls.BOTH_COPIES,
        schemes.both_copies(lambda x, rowwise: rowwise),
        "columnwise",
        cause="rounding",
        operands="the column-wise input",
    ),
    _fault("nvfp4_blocks_of_32", _NVFP4, "gaussian", "granularity", block=(1, 32)),
    _fault(
        "nvfp4_weight_by_row", _NVFP4, "gaussian", "granularity", block=(1, 16), variant="weight"
    ),
    _fault("amax_without_abs", _TENSOR, "negative_peak", "amax", amax=lambda b: b.max().relu()),
    _fault("amax_floor_too_high", _TENSOR, "tiny", "amax", amax=lambda b: amax(b).clamp(min=1e-6)),
    _fault(
        "floor_on_the_scale",
        _TENSOR,
        "vanishing",
        "amax",
        decode=lambda amax, top: (amax / top).clamp(min=1e-12),
    ),
    _fault("amax_of_zero_unguarded", _TENSOR, "zero_input", "amax", decode=_unguarded),
    _fault(
        "smallest_e8m0_scale_is_zero",
        controls.MX_FLOOR_CAST,
        "bottom",
        "scale_range",
        decode=_without_the_smallest_scale,
    ),
    Mutant(
        "scale_overflows",
        _TENSOR,
        lambda case: _with_no_largest_scale,
        r"\[bottom\]",
        cause="scale_range",
        operands="input",
    ),
    _fault("amax_overflows", _TENSOR, "top", None, amax=_through_a_square),
    _fault("amax_misses_the_last", _TENSOR, "positive_peak_last", None, amax=_skipping_the_last),
    _fault(
        "amax_misses_a_partial_tile",
        _TENSOR,
        "positive_peak_last",
        None,
        amax=_skipping_a_partial_tile,
        variant="ragged",
    ),
    _fault("subnormal_codes_flushed", _MX, "subnormals", "rounding", cast=_flush_codes),
    _fault("never_stochastic", controls.STOCHASTIC_CAST, "gaussian", "rounding", cast=to_nearest),
    Mutant(
        "nan_turned_into_zero",
        _TENSOR,
        _on(lambda x: x.nan_to_num(0.0, torch.inf, -torch.inf)),
        r"\[nan\]",
        cause="nan",
        operands="input",
    ),
    Mutant(
        "nan_clamped_away",
        controls.ROW_BYTES,
        lambda case: _clamping_nan,
        r"\[nan\]",
        cause="nan",
    ),
    Mutant(
        "strides_ignored",
        _TENSOR,
        _on(_ignoring_strides),
        r"\[transposed\]",
        report="pytorch/FBGEMM#2919",
    ),
    Mutant(
        "offsets_wrap_around",
        _TENSOR,
        _on(_with_short_offsets),
        r"\[tall\]",
        report="vllm-project/vllm#42173",
    ),
    Mutant(
        "last_row_has_its_neighbours_scale",
        controls.ROW_BYTES,
        _repeating_a_scale,
        "scales are wrong",
        cause="gain",
    ),
)
