"""The kernel for rows. A program reads its rows again for each statistic, from the GPU's cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl import activations
from quantcheck.reference_impl.kernels.casts_triton import (
    FLOAT32_MAX,
    divide,
    nvfp4_block_scales,
    to_e2m1,
    to_fp8,
    to_int8,
)
from quantcheck.reference_impl.kernels.launch_triton import FUSED, on_device_of
from quantcheck.reference_impl.kernels.quantize_triton import (
    Rule,
    Source,
    block_scales,
    fit,
    magnitude_bits,
    rule_of,
)
from quantcheck.reference_impl.kernels.tuning import Tuning
from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.quantizers.serving import IntegerQuantizer

_TILE = 2048  # values
_GELU_SCALE, _GELU_CUBIC, _QUICK_GELU_SLOPE = map(
    tl.constexpr, (activations.GELU_SCALE, activations.GELU_CUBIC, activations.QUICK_GELU_SLOPE)
)


class Prologue(NamedTuple):
    """As constants."""

    centres: Any = False
    eps: Any = 0.0
    gain_offset: Any = 0.0
    curve: Any = ""
    gated: Any = False
    limit: Any = 0.0
    alpha: Any = 0.0
    linear_offset: Any = 0.0


class Given(NamedTuple):
    """Only tuples: beside a pointer, Triton 3.6 would forget a nested stride of 1."""

    x: Source
    residual: Source
    weight: Source
    bias: Source


class Written(NamedTuple):
    data: Any
    scales: Any
    static_scale: Any
    total: Any
    slots: Any  # if each run of `heads` rows goes to a slot of a cache, or nowhere if negative
    heads: int


def launch(
    rows: Any,
    quantizer: Quantizer | None,
    scale: Tensor | None,
    results: Sequence[Tensor],
    tuning: Tuning,
    slots: Tensor | None = None,
) -> None:
    """`rows` is a `Rows`. A static scale is copied only into results that have a place for it."""
    (count, columns), x, residual = rows.shape, rows.x, rows.residual
    data, *others = results[: len(results) - (residual is not None)]
    if scale is not None and slots is None:
        others.pop().copy_(scale.view(()))
    scales = others[0] if others else None
    if scales is not None and scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    rule = _rule(quantizer, x.dtype, tuning)
    width = min(max(triton.next_power_of_2(columns), rule.width, 16), _TILE)
    given = Given(*map(_source, (x, residual, rows.weight, rows.bias)))
    total, heads = None if residual is None else results[-1], 1 if slots is None else len(slots)
    written = Written(data, scales, scale, total, slots, count // heads if slots is not None else 1)
    constants = Prologue(*map(tl.constexpr, _prologue(rows))), Rule(*map(tl.constexpr, rule))
    with on_device_of(x):
        rows_kernel[(triton.cdiv(count, _TILE // width),)](
            given, written, count, columns, *constants, _TILE // width, width, **FUSED
        )


def _source(tensor: Tensor | None) -> Source:
    """A vector serves every row."""
    return Source(None, 0, 0) if tensor is None else Source(tensor, *(0, *tensor.stride())[-2:])


def _rule(quantizer: Quantizer | None, dtype: torch.dtype, tuning: Tuning) -> Rule:
    if isinstance(quantizer, IntegerQuantizer):
        return Rule("integer", *quantizer.block, 2.0 ** (quantizer.bits - 1) - 1, False)
    return rule_of(quantizer, dtype, tuning) if quantizer else Rule("none", 1, 0, 0.0, False)


def _prologue(rows: Any) -> Prologue:
    if norm := rows.norm:
        return Prologue(norm.centres, norm.eps, float(norm.zero_centered_gamma))
    if (function := rows.activation) is None:
        return Prologue()
    if function.name != "clamped_swiglu":
        curve = activations.GATES.get(function.name, function.name)
        return Prologue(curve=curve, gated=function.gated)
    settings = function.limit, function.alpha, function.glu_linear_offset
    return Prologue(False, 0.0, 0.0, "swish", True, *settings)


@triton.jit(do_not_specialize=["rows"])
def rows_kernel(
    given: Given,
    written: Written,
    rows: tl.tensor,
    columns: tl.tensor,
    prologue: Prologue,
    rule: Rule,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    place = row
    if written.slots is not None:
        slot = tl.load(written.slots + row // written.heads, row < rows, -1).to(tl.int64)
        place = slot * written.heads + row % written.heads
    wanted = (row < rows) & (place >= 0)
    tile = row, wanted, columns

    mean = tl.zeros((BLOCK_M, 1), tl.float32)
    gain = tl.zeros((BLOCK_M, 1), tl.float32)
    if given.weight.data is not None:
        if prologue.centres:
            for first in range(0, columns, BLOCK_N):
                mean += tl.sum(_summed(given, tile, first, BLOCK_N), 1, keep_dims=True)
            mean /= columns
        for first in range(0, columns, BLOCK_N):
            total = _summed(given, tile, first, BLOCK_N)
            if written.total is not None:
                _store(written.total, total, place, wanted, first, columns)
            centred = tl.where(first + tl.arange(0, BLOCK_N)[None, :] < columns, total - mean, 0.0)
            gain += tl.sum(centred * centred, 1, keep_dims=True)
        gain = tl.rsqrt(gain / columns + prologue.eps)

    amax = tl.zeros((BLOCK_M, 1), tl.int32)
    if rule.kind != "none" and rule.height == 1 and not rule.width:
        for first in range(0, columns, BLOCK_N):
            values = _values(given, tile, first, mean, gain, prologue, BLOCK_N)
            amax = tl.maximum(amax, tl.max(magnitude_bits(values, rule), 1, keep_dims=True))
    for first in range(0, columns, BLOCK_N):
        values = _values(given, tile, first, mean, gain, prologue, BLOCK_N)
        if rule.kind == "none":
            _store(written.data, values, place, wanted, first, columns)
        else:
            _quantize(values, amax, written, place, wanted, first, columns, rule)


@triton.jit
def _load(
    source: Source, tile: tl.tuple, first: tl.tensor, skip: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    row, wanted, columns = tile
    column = first + tl.arange(0, WIDTH)[None, :]
    offsets = row[:, None] * source.row_stride + (skip + column).to(tl.int64) * source.column_stride
    return tl.load(source.data + offsets, wanted[:, None] & (column < columns), 0.0).to(tl.float32)


@triton.jit
def _vector(source: Source, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    offsets = column.to(tl.int64) * source.column_stride
    return tl.load(source.data + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _store(
    data: tl.tensor,
    values: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
) -> None:
    column = first + tl.arange(0, values.shape[1])[None, :]
    inside = wanted[:, None] & (column < columns)
    tl.store(data + place[:, None] * columns + column, values.to(data.dtype.element_ty), inside)


@triton.jit
def _summed(given: Given, tile: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    total = _load(given.x, tile, first, 0, WIDTH)
    if given.residual.data is not None:
        total += _load(given.residual, tile, first, 0, WIDTH)
    return total


@triton.jit
def _values(
    given: Given,
    tile: tl.tuple,
    first: tl.tensor,
    mean: tl.tensor,
    gain: tl.tensor,
    prologue: Prologue,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rounded to the activations' dtype, and zero past the row's end."""
    values = _summed(given, tile, first, WIDTH)
    column = first + tl.arange(0, WIDTH)[None, :]
    inside = column < tile[2]
    if given.weight.data is not None:
        weight = _vector(given.weight, column, inside)
        values = (values - mean) * gain * (weight + prologue.gain_offset)
        if given.bias.data is not None:
            values += _vector(given.bias, column, inside)
    if prologue.curve != "":
        if prologue.limit > 0:
            values = tl.minimum(values, prologue.limit, propagate_nan=tl.PropagateNan.ALL)
        values = _activated(values, prologue)
    if prologue.gated:
        linear = _load(given.x, tile, first, tile[2], WIDTH)
        if prologue.limit > 0:
            linear = tl.clamp(linear, -prologue.limit, prologue.limit, tl.PropagateNan.ALL)
            linear += prologue.linear_offset
        values *= linear
    return tl.where(inside, values, 0.0).to(given.x.data.dtype.element_ty).to(tl.float32)


@triton.jit
def _activated(u: tl.tensor, prologue: Prologue) -> tl.tensor:
    if prologue.curve == "relu" or prologue.curve == "srelu":
        result = tl.maximum(u, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if prologue.curve == "srelu":
            result *= result
    elif prologue.curve == "sigmoid":
        result = tl.sigmoid(u)
    elif prologue.curve == "gelu":
        result = u * tl.sigmoid(_GELU_SCALE * u * (1 + _GELU_CUBIC * u * u))
    elif prologue.curve == "qgelu":
        result = u * tl.sigmoid(_QUICK_GELU_SLOPE * u)
    elif prologue.curve == "swish":
        result = u * tl.sigmoid(prologue.alpha * u)
    else:
        result = u * tl.sigmoid(u)
    return result


@triton.jit
def _quantize(
    values: tl.tensor,
    amax: tl.tensor,
    written: Written,
    place: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    rule: Rule,
) -> None:
    """`amax` is each row's, as bits, where its scale needs that."""
    RUNS: tl.constexpr = values.shape[1] // rule.width if rule.width else 1
    runs = tl.reshape(values, (values.shape[0], RUNS, values.shape[1] // RUNS))
    if rule.width:
        amax = tl.max(magnitude_bits(runs, rule), 2)
    amax = amax.to(tl.float32, bitcast=True)
    if written.static_scale is not None:
        encode = tl.broadcast_to(divide(1.0, tl.load(written.static_scale)), amax.shape)
        if rule.kind == "nvfp4":
            encode, stored = nvfp4_block_scales(amax, encode, rule.round_first)
    elif rule.kind == "integer":
        encode = fit(amax, rule.max, FLOAT32_MAX)
        stored = tl.where(amax <= FLOAT32_MAX, divide(1.0, encode), float("nan"))
    else:
        encode, stored = block_scales(amax, None, rule, None)
    if rule.width:
        count = tl.cdiv(columns, rule.width)
        _store(written.scales, stored, place, wanted, first // rule.width, count)
    elif written.scales is not None:
        _store(written.scales, stored, place, wanted, 0, 1)

    scaled = tl.reshape(runs * encode[:, :, None], values.shape)
    if rule.kind == "nvfp4":
        _store(written.data, to_e2m1(scaled, None), place, wanted, first // 2, columns // 2)
    elif rule.kind == "integer":
        _store(written.data, to_int8(scaled, rule.max), place, wanted, first, columns)
    else:
        codes = to_fp8(scaled, written.data.dtype.element_ty, rule.max, rule.round_first)
        _store(written.data, codes, place, wanted, first, columns)
