"""One output tile of a scaled GEMM, which the plain and the grouped kernels share."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl.kernels.casts_triton import from_e2m1, from_e8m0
from quantcheck.reference_impl.kernels.launch_triton import Maker, descriptor
from quantcheck.reference_impl.kernels.operands import Operand, data_of, scale_block, scaling_of
from quantcheck.reference_impl.kernels.tuning import Tile, Tuning
from quantcheck.reference_impl.quantizers.base import Scaling
from quantcheck.reference_impl.quantizers.blocks import WHOLE

_BAND = tl.constexpr(8)


class Matrix(NamedTuple):
    """An operand as a kernel takes it. Where all groups share a tensor, that stride is zero."""

    data: Any
    group_stride: int
    row_stride: int
    k_stride: int
    scales: Any = None
    scale_group_stride: int = 0
    scale_row_stride: int = 0
    rows_per_scale: Any = None  # 0 is all of them
    tensor_scale: Any = None


def as_matrix(operand: Operand, groups_along: int | None = None) -> Matrix:
    """The groups lie along that axis of a matrix, or along the first of three."""
    data = data_of(operand)
    stacked = data.dim() == 3
    layout = data, data.stride(0) if stacked else 0, data.stride(-2), data.stride(-1)
    if isinstance(operand, Tensor):
        return Matrix(*layout)
    scales, block = operand.scales, scale_block(operand)
    if scaling_of(operand) is Scaling.MX:
        scales = scales.view(torch.uint8)
    if block[1] != WHOLE and scales.stride(-1) != 1:
        scales = scales.contiguous()
    group_stride = scales.stride(0) if stacked else 0
    if groups_along is not None and block[groups_along] == WHOLE:
        group_stride = scales.stride(groups_along)
    return Matrix(
        *layout,
        scales,
        group_stride,
        scales.stride(-2),
        tl.constexpr(block[0]),
        None if operand.tensor_scale is None else operand.tensor_scale.contiguous(),
    )


OPERAND_TILES: Mapping[str, Maker] = MappingProxyType(
    {
        "a_tiles": lambda got: descriptor(got, got["a"].data, got["BLOCK_M"], got["BLOCK_K"]),
        "b_tiles": lambda got: descriptor(got, got["b"].data, got["BLOCK_N"], got["BLOCK_K"]),
    }
)


def plan(a: Operand, fast_accumulation: bool, tuning: Tuning) -> tuple[tuple[Tile, ...], str]:
    """The tiles to choose from, and the kind of main loop."""
    scaling = scaling_of(a)
    if scaling is None:
        return tuning.wide, "plain"
    if scaling is Scaling.BLOCK_128:
        return tuning.two_sums, "block_128"
    if scaling in tuning.native_blocks:
        return tuning.microscaled, scaling.value
    if scaling in (Scaling.MX, Scaling.NVFP4):
        return tuning.decoding, f"decode_{scaling.value}"
    if tuning.short_accumulator and not fast_accumulation:
        return tuning.two_sums, "promoted"
    return tuning.fp8, "plain"


@triton.jit
def tile_position(program: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> Any:
    """Programs walk down bands of a few tile rows, so that neighbours share operands in L2."""
    first = program // (_BAND * tiles_n) * _BAND
    height = tl.minimum(tiles_m - first, _BAND)
    within = program % (_BAND * tiles_n)
    return first + within % height, within // height


@triton.jit
def product(
    a: Matrix,
    b: Matrix,
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    group: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    LOOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The scaled sums over [start, stop), for one tile of an [m, n] result.

    With descriptors of the operands' tiles, `stop` must be the end of their rows.
    """
    PACKED: tl.constexpr = 2 if LOOP == "nvfp4" or LOOP == "decode_nvfp4" else 1
    RUN: tl.constexpr = 32 // PACKED
    STORED: tl.constexpr = BLOCK_K // PACKED
    # Rows past the edge wrap around, which keeps their masks out of the main loop.
    a_rows = (first_row + tl.arange(0, BLOCK_M)) % m
    b_rows = (first_column + tl.arange(0, BLOCK_N)) % n
    k = tl.arange(0, STORED)
    a_tile = _pointers(a, group, a_rows, start // PACKED + k)
    b_tile = _pointers(b, group, b_rows, start // PACKED + k)
    if a.scales is not None:
        a_scales = _scale_pointers(a, group, a_rows)
        # A square block that covers the tile's columns has one scale, which saves registers.
        b_scales = _scale_pointers(
            b, group, first_column if b.rows_per_scale >= BLOCK_N else b_rows
        )
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # If the loop might be skipped, ptxas would wait for each matrix instruction before the next.
    last = tl.maximum(stop, start + 1) if LOOP == "plain" else stop
    for position in tl.range(start, last, BLOCK_K):
        if a_tiles is None:
            inside = (k < (stop - position) // PACKED)[None, :]
            x = tl.load(a_tile, inside, 0.0)
            w = tl.load(b_tile, inside, 0.0)
            a_tile += tl.cast(a.k_stride, tl.int64) * STORED
            b_tile += tl.cast(b.k_stride, tl.int64) * STORED
        else:
            x = a_tiles.load([first_row, position])
            if len(b_tiles.block_shape) == 2:
                w = b_tiles.load([first_column, position])
            else:
                w = tl.reshape(b_tiles.load([group, first_column, position]), (BLOCK_N, BLOCK_K))
        if LOOP == "plain":
            total = tl.dot(x, w.T, total)
        elif LOOP == "promoted":
            # Without the bound, Triton would fold this addition into the instruction on Ada.
            total += tl.dot(x, w.T, max_num_imprecise_acc=BLOCK_K)
        elif LOOP == "block_128":
            tl.static_assert(BLOCK_K == 128)
            block = position // 128
            total += _rescaled(tl.dot(x, w.T), tl.load(a_scales + block), tl.load(b_scales + block))
        else:
            runs = position // RUN + tl.arange(0, BLOCK_K // RUN)[None, :]
            x_scales = tl.load(a_scales[:, None] + runs, runs * RUN < stop, 0.0)
            w_scales = tl.load(b_scales[:, None] + runs, runs * RUN < stop, 0.0)
            total = _microscaled(x, x_scales, w, w_scales, total, LOOP)
    if a.scales is not None and (LOOP == "plain" or LOOP == "promoted"):
        total = _rescaled(total, tl.load(a_scales), tl.load(b_scales))
    if a.tensor_scale is not None:
        total = total * tl.load(a.tensor_scale + group) * tl.load(b.tensor_scale + group)
    return total


@triton.jit
def biased(values: tl.tensor, bias: tl.tensor, first_column: tl.tensor, n: tl.tensor) -> tl.tensor:
    columns = first_column + tl.arange(0, values.shape[1])
    return values + tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]


@triton.jit
def store(
    out: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    stop: tl.tensor,
    n: tl.tensor,
) -> None:
    rows = first_row + tl.arange(0, values.shape[0])
    columns = first_column + tl.arange(0, values.shape[1])
    pointers = out + rows[:, None].to(tl.int64) * n + columns[None, :]
    inside = (rows < stop)[:, None] & (columns < n)[None, :]
    tl.store(pointers, values.to(out.dtype.element_ty), inside)


@triton.jit
def _pointers(matrix: Matrix, group: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    first = matrix.data + tl.cast(group, tl.int64) * matrix.group_stride
    starts = first + rows.to(tl.int64) * matrix.row_stride
    return starts[:, None] + k.to(tl.int64)[None, :] * matrix.k_stride


@triton.jit
def _scale_pointers(matrix: Matrix, group: tl.tensor, rows: tl.tensor) -> tl.tensor:
    pointers = matrix.scales + tl.cast(group, tl.int64) * matrix.scale_group_stride
    if matrix.rows_per_scale:
        pointers = pointers + (rows // matrix.rows_per_scale).to(tl.int64) * matrix.scale_row_stride
    return pointers


@triton.jit
def _rescaled(values: tl.tensor, of_rows: tl.tensor, of_columns: tl.tensor) -> tl.tensor:
    """Each factor is a scalar or a vector."""
    if len(of_columns.shape) == 0:
        of_rows = of_rows * of_columns
    else:
        values = values * of_columns[None, :]
    return values * (of_rows if len(of_rows.shape) == 0 else of_rows[:, None])


@triton.jit
def _microscaled(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    total: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """Without the instructions, blocks are decoded to bfloat16, which holds them exactly."""
    if LOOP == "nvfp4":
        total = tl.dot_scaled(x, x_scales, "e2m1", w.T, w_scales, "e2m1", total)
    elif LOOP == "mx":
        X_FORMAT: tl.constexpr = "e5m2" if x.dtype == tl.float8e5 else "e4m3"
        W_FORMAT: tl.constexpr = "e5m2" if w.dtype == tl.float8e5 else "e4m3"
        total = tl.dot_scaled(x, x_scales, X_FORMAT, w.T, w_scales, W_FORMAT, total)
    elif LOOP == "decode_mx":
        total = tl.dot(_scaled(x, from_e8m0(x_scales)), _scaled(w, from_e8m0(w_scales)).T, total)
    else:
        # The order of a sum is free, so the low and the high nibbles need no interleaving.
        for SHIFT in tl.static_range(0, 8, 4):
            x_values = _scaled(from_e2m1(x >> SHIFT), x_scales.to(tl.float32))
            w_values = _scaled(from_e2m1(w >> SHIFT), w_scales.to(tl.float32))
            total = tl.dot(x_values, w_values.T, total)
    return total


@triton.jit
def _scaled(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = factors.shape[1]
    runs = tl.reshape(values.to(tl.float32), (ROWS, RUNS, values.shape[1] // RUNS))
    return tl.reshape(runs * factors[:, :, None], values.shape).to(tl.bfloat16)
