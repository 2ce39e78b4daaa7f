"""The quantiser kernels. One read of a tile gives its amaxes, its scales and both its copies.

Where a scale depends on more than a tile, a first kernel measures the amaxes for both copies.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl import formats
from quantcheck.reference_impl.kernels.casts_triton import (
    FLOAT32_MAX,
    divide,
    from_e8m0,
    nvfp4_block_scales,
    to_e2m1,
    to_fp8,
)
from quantcheck.reference_impl.kernels.launch_triton import FUSED, on_device_of
from quantcheck.reference_impl.kernels.tuning import Tuning
from quantcheck.reference_impl.quantizers import nvfp4
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer, Scaling
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer, StaticQuantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer

_INFINITY_BITS = tl.constexpr(0x7F800000)
_NEGATED = tl.constexpr(nvfp4.NEGATED)


class Source(NamedTuple):
    data: Any
    row_stride: int
    column_stride: int


class Copy(NamedTuple):
    data: Any  # None if this copy is not wanted
    scales: Any
    tensor_scale: Any
    amax: Any  # as bits: one for each row, or one for the tensor


class Rule(NamedTuple):
    """A quantiser's settings, as constants. A block's extent of 0 is the whole axis."""

    kind: Any
    height: Any
    width: Any
    max: Any
    round_first: Any
    amax_floor: Any = 0.0
    largest_scale: Any = formats.FLOAT32_MAX
    power_of_two: Any = False
    max_exponent: Any = 0
    hadamard: Any = False


def launch(
    quantizer: Quantizer, matrix: Tensor, rowwise: bool, columnwise: bool, tuning: Tuning
) -> list[QuantizedMatrix]:
    rule = rule_of(quantizer, matrix.dtype, tuning)
    if rule.kind == "nvfp4":
        nvfp4.require_whole_runs(matrix, rowwise=rowwise, columnwise=columnwise)
    if rule.hadamard and columnwise:
        nvfp4.require_bfloat16(matrix)
    rows, columns = matrix.shape
    made = [
        quantizer.empty(*shape, matrix.device) if wanted else None
        for shape, wanted in (((rows, columns), rowwise), ((columns, rows), columnwise))
    ]
    measures = rule.kind == "nvfp4" or (rule.kind == "amax" and not rule.width)
    amaxes: Any = None, None
    if measures:
        counts = [rows, columns] if quantizer.scaling is Scaling.ROW else [1, 1]
        amaxes = matrix.new_zeros(sum(counts), dtype=torch.int32).split(counts)
    copies = [_copy(copy, amax) for copy, amax in zip(made, amaxes, strict=True)]

    tile, warps = _shape(rule, columnwise)
    grid = (triton.cdiv(rows, tile) * triton.cdiv(columns, tile),)
    given = Source(matrix, *matrix.stride()), rows, columns, *copies, Rule(*map(tl.constexpr, rule))
    options = {"num_warps": warps, **FUSED}
    if rule.kind == "delayed" and tuning.delayed_registers:
        options["maxnreg"] = tuning.delayed_registers
    with on_device_of(matrix):
        if measures:
            amax_kernel[grid](*given, tile, **options)
        quantize_kernel[grid](*given, *_state(quantizer, matrix), tile, **options)
    return [copy for copy in made if copy is not None]


def _shape(rule: Rule, columnwise: bool) -> tuple[int, int]:
    """A tile's edge, and its warps."""
    tile = max(rule.width, 64)
    if tile > 64:
        return tile, 8 if columnwise else 4
    return tile, 2 if columnwise and rule.kind.startswith("mx") else 4


def rule_of(quantizer: Quantizer, dtype: torch.dtype, tuning: Tuning) -> Rule:
    element = formats.FP8_FORMATS[getattr(quantizer, "format", "e4m3")]
    common = *quantizer.block, element.max, tuning.casts_through_float16
    if isinstance(quantizer, Float8Quantizer):
        return Rule(
            "amax",
            *common,
            amax_floor=quantizer.amax_floor,
            largest_scale=quantizer.largest_scale(dtype),
            power_of_two=quantizer.power_of_two,
        )
    if isinstance(quantizer, MXQuantizer):
        return Rule(f"mx_{quantizer.scale_rounding}", *common, max_exponent=element.max_exponent)
    if isinstance(quantizer, nvfp4.NVFP4Quantizer):
        return Rule("nvfp4", *common, hadamard=quantizer.hadamard)
    return Rule("delayed" if isinstance(quantizer, DelayedQuantizer) else "static", *common)


def _state(quantizer: Quantizer, matrix: Tensor) -> tuple[object, Tensor | None]:
    """What the kernel is given beside the matrix, and where it records an amax."""
    if isinstance(quantizer, DelayedQuantizer):
        return quantizer.scale, quantizer.amax_history.view(torch.int32)
    if isinstance(quantizer, StaticQuantizer):
        return quantizer.scale, None
    if isinstance(quantizer, nvfp4.NVFP4Quantizer) and quantizer.stochastic:
        # Drawn on the device, so that each replay of a CUDA graph gets a new seed.
        return torch.randint(1 << 62, (1,), device=matrix.device), None
    return None, None


def _copy(matrix: QuantizedMatrix | None, amax: Tensor | None) -> Copy:
    if matrix is None:
        return Copy(None, None, None, None)
    is_e8m0 = matrix.quantizer.scaling is Scaling.MX
    scales = matrix.scales.view(torch.uint8) if is_e8m0 else matrix.scales
    return Copy(matrix.data, scales, matrix.tensor_scale, amax)


@triton.jit
def amax_kernel(
    source: Source,
    rows: tl.tensor,
    columns: tl.tensor,
    rowwise: Copy,
    columnwise: Copy,
    rule: Rule,
    TILE: tl.constexpr,
) -> None:
    tile, row, column = _load(source, rows, columns, TILE)
    if rowwise.data is not None:
        _measure(tile, row, rows, rowwise, rule)
    if columnwise.data is not None:
        _measure(_transposed(tile, rule), column, columns, columnwise, rule)


@triton.jit
def quantize_kernel(
    source: Source,
    rows: tl.tensor,
    columns: tl.tensor,
    rowwise: Copy,
    columnwise: Copy,
    rule: Rule,
    state: tl.tensor,
    history: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tile, row, column = _load(source, rows, columns, TILE)
    down, across = _position(columns, TILE)
    if history is not None:
        tl.atomic_max(history, tl.max(magnitude_bits(tile, rule)), sem="relaxed")
    if rowwise.data is not None:
        _write(tile, row, across, rows, columns, rowwise, rule, state, 0)
    if columnwise.data is not None:
        transposed = _transposed(tile, rule)
        _write(transposed, column, down, columns, rows, columnwise, rule, state, 1)


@triton.jit
def _position(columns: tl.tensor, TILE: tl.constexpr) -> Any:
    """Programs go along the rows, as the memory does."""
    count = tl.cdiv(columns, TILE)
    return tl.program_id(0) // count, tl.program_id(0) % count


@triton.jit
def _load(source: Source, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr) -> Any:
    down, across = _position(columns, TILE)
    row = down.to(tl.int64) * TILE + tl.arange(0, TILE)
    column = across.to(tl.int64) * TILE + tl.arange(0, TILE)
    offsets = row[:, None] * source.row_stride + column[None, :] * source.column_stride
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    return tl.load(source.data + offsets, inside, 0.0), row, column


@triton.jit
def _transposed(tile: tl.tensor, rule: Rule) -> tl.tensor:
    transposed = tile.T
    if rule.hadamard:
        i = tl.arange(0, 16)[:, None]
        common = i & tl.arange(0, 16)[None, :]
        odd = (common ^ (common >> 1) ^ (common >> 2) ^ (common >> 3) ^ (_NEGATED >> i)) & 1
        rotation = tl.where(odd == 1, -0.25, 0.25).to(tile.dtype)
        runs = tl.reshape(transposed, (tile.shape[0] * tile.shape[1] // 16, 16))
        transposed = tl.reshape(tl.dot(runs, rotation).to(tile.dtype), tile.shape)
    return transposed


@triton.jit
def magnitude_bits(tile: tl.tensor, rule: Rule) -> tl.tensor:
    """Ordered as magnitudes are, with NaN above infinity. Float32 scales pass over a NaN."""
    bits = tile.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if rule.kind == "amax" or rule.kind == "delayed":
        bits = tl.where(bits > _INFINITY_BITS, 0, bits)
    return bits


@triton.jit
def _measure(tile: tl.tensor, row: tl.tensor, rows: tl.tensor, copy: Copy, rule: Rule) -> None:
    amax = tl.max(magnitude_bits(tile, rule), 1)
    if rule.kind == "amax" and rule.height == 1:
        tl.atomic_max(copy.amax + row, amax, row < rows, sem="relaxed")
    else:
        tl.atomic_max(copy.amax, tl.max(amax), sem="relaxed")


@triton.jit
def _write(
    tile: tl.tensor,
    row: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    copy: Copy,
    rule: Rule,
    state: tl.tensor,
    COPY: tl.constexpr,
) -> None:
    """Quantise along the tile's rows. It is tile number `across` of those rows."""
    TILE: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = TILE // rule.width if rule.width else 1
    runs = tl.reshape(tile.to(tl.float32), (TILE, RUNS, TILE // RUNS))
    if rule.width:
        amax = tl.max(magnitude_bits(runs, rule), 2)
        if rule.height > 1:
            squares = tl.reshape(amax, (TILE // rule.height, rule.height, RUNS))
            amax = tl.reshape(
                tl.broadcast_to(tl.max(squares, 1)[:, None, :], squares.shape), amax.shape
            )
    elif rule.kind == "amax":
        amax = tl.load(copy.amax + row * rule.height, row < rows, 0)[:, None]
    else:
        amax = tl.zeros((TILE, 1), tl.int32)
    encode, stored = block_scales(amax.to(tl.float32, bitcast=True), copy, rule, state)
    _store_scales(stored, row, across, rows, columns, copy, rule)

    scaled = tl.reshape(runs * encode[:, :, None], tile.shape)
    PACKED: tl.constexpr = 2 if rule.kind == "nvfp4" else 1
    if rule.kind != "nvfp4":
        codes = to_fp8(scaled, copy.data.dtype.element_ty, rule.max, rule.round_first)
    elif state is None:
        codes = to_e2m1(scaled, None)
    else:
        place = row[:, None] * columns + across * TILE + tl.arange(0, TILE)[None, :]
        codes = to_e2m1(scaled, tl.rand(tl.load(state) + COPY, place.to(tl.int32)))
    column = across * (TILE // PACKED) + tl.arange(0, TILE // PACKED)
    inside = (row < rows)[:, None] & (column < columns // PACKED)[None, :]
    tl.store(copy.data + row[:, None] * (columns // PACKED) + column[None, :], codes, inside)


@triton.jit
def block_scales(amax: tl.tensor, copy: Copy, rule: Rule, state: tl.tensor) -> Any:
    """Each block's encode factor, and the scale that is stored for it."""
    if rule.kind == "amax":
        encode = fit(tl.maximum(amax, rule.amax_floor), rule.max, rule.largest_scale)
        if rule.power_of_two:
            encode = (encode.to(tl.int32, bitcast=True) & _INFINITY_BITS).to(
                tl.float32, bitcast=True
            )
        stored = divide(1.0, encode)
    elif rule.kind == "delayed":
        encode = amax + tl.load(state)
        stored = divide(1.0, encode)
    elif rule.kind == "static":
        stored = amax + tl.cast(state, tl.float32)
        encode = divide(1.0, stored)
    elif rule.kind == "nvfp4":
        tensor_amax = tl.load(copy.amax).to(tl.float32, bitcast=True)
        tensor_encode = fit(tensor_amax, rule.max * 6, FLOAT32_MAX)
        decode = divide(1.0, tensor_encode)
        first = tl.program_id(0) == 0
        tl.store(
            copy.tensor_scale, tl.where(tensor_amax == float("inf"), tensor_amax, decode), first
        )
        encode, stored = nvfp4_block_scales(amax, tensor_encode, rule.round_first)
    else:
        if rule.kind == "mx_floor":
            biased = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - rule.max_exponent, 0)
        else:
            bits = (amax * (1 / rule.max)).to(tl.int32, bitcast=True)
            biased = tl.where(bits <= 1 << 22, 0, (bits + (1 << 23) - 1) >> 23)
        biased = tl.where(amax != amax, 255, tl.where(amax == float("inf"), 254, biased))
        encode = from_e8m0(tl.where(biased == 255, 255, 254 - biased))
        stored = biased.to(tl.uint8)
    return encode, stored


@triton.jit
def _store_scales(
    stored: tl.tensor,
    row: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    copy: Copy,
    rule: Rule,
) -> None:
    """`stored` has a row for each of the tile's, and a shared scale is written from its first."""
    HEIGHT: tl.constexpr = 1 if rule.kind == "nvfp4" else rule.height
    run = across * stored.shape[1] + tl.arange(0, stored.shape[1])
    count = tl.cdiv(columns, rule.width) if rule.width else 1
    if HEIGHT:
        place = row // HEIGHT * count
        writes = (row < rows) & (row % HEIGHT == 0)
    else:
        place = row
        writes = row == 0
    inside = writes[:, None] & (run < count)[None, :]
    tl.store(copy.scales + place[:, None] + run[None, :], stored, inside)


@triton.jit
def fit(amax: tl.tensor, TARGET: tl.constexpr, ON_OVERFLOW: tl.constexpr) -> tl.tensor:
    """The factor that takes `amax` to the target. It is 1 for zero and for infinity."""
    factor = divide(TARGET, amax)
    factor = tl.where(factor == float("inf"), ON_OVERFLOW, factor)
    return tl.where((amax == 0) | (amax == float("inf")), 1.0, factor)
