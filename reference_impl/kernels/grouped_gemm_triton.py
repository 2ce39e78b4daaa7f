"""The grouped GEMM kernels. Their grids follow from shapes alone, and spare programs leave."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl.kernels.launch_triton import (
    FUSED,
    autotuned,
    bucket,
    can_describe,
    on_device_of,
)
from quantcheck.reference_impl.kernels.operands import Operand, data_of, scale_block, summed_length
from quantcheck.reference_impl.kernels.tiles_triton import (
    OPERAND_TILES,
    Matrix,
    as_matrix,
    biased,
    plan,
    product,
    store,
    tile_position,
)
from quantcheck.reference_impl.kernels.tuning import Tuning
from quantcheck.reference_impl.recipes import Recipe


def launch(
    a: Operand,
    weights: Operand,
    ends: Tensor,
    out_dtype: torch.dtype,
    biases: Tensor | None,
    fast_accumulation: bool,
    tuning: Tuning,
) -> Tensor:
    (groups, n, _), m, k = data_of(weights).shape, len(data_of(a)), summed_length(a)
    out = data_of(a).new_empty((m, n), dtype=out_dtype)
    tiles, loop = plan(a, fast_accumulation, tuning)
    key = "m_bucket", "n", "k", "GROUPS", "LOOP"
    may_describe = can_describe(data_of(a), data_of(weights))
    kernel = autotuned(grouped_gemm_kernel, tiles, key, may_describe, **OPERAND_TILES)

    def grid(chosen: dict[str, int]) -> tuple[int]:
        # Each group may end in a partial tile.
        tiles_m = triton.cdiv(m, chosen["BLOCK_M"]) + groups
        return (tiles_m * triton.cdiv(n, chosen["BLOCK_N"]),)

    given = as_matrix(a, 0), as_matrix(weights), None if biases is None else biases.contiguous()
    slots = triton.next_power_of_2(groups + 1)
    with on_device_of(out):
        kernel[grid](
            *given, ends.contiguous(), out, m, n, k, bucket(m), groups, slots, loop, **FUSED
        )
    return out


def launch_for_weights(
    a: Operand, b: Operand, ends: Tensor, out_dtype: torch.dtype, tuning: Tuning
) -> Tensor:
    m, n, k = len(data_of(a)), len(data_of(b)), summed_length(a)
    out = data_of(a).new_empty((len(ends), m, n), dtype=out_dtype)
    tiles, loop = plan(a, False, tuning)
    # A descriptor would read on into the next group.
    kernel = autotuned(grouped_weight_gemm_kernel, tiles, ("m", "n", "k_bucket", "LOOP"), False)
    unit = 1 if isinstance(a, Tensor) else math.lcm(Recipe.alignment, scale_block(a)[1] or 1)

    def grid(chosen: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(m, chosen["BLOCK_M"]) * triton.cdiv(n, chosen["BLOCK_N"]), len(ends)

    given = as_matrix(a, 1), as_matrix(b, 1), ends.contiguous()
    with on_device_of(out):
        kernel[grid](*given, out, m, n, k, bucket(k // len(ends)), unit, loop, **FUSED)
    return out


@triton.jit(do_not_specialize=["m", "m_bucket"])
def grouped_gemm_kernel(
    a: Matrix,
    b: Matrix,
    biases: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    m_bucket: tl.tensor,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    LOOP: tl.constexpr,
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(n, BLOCK_N)
    tile_m, tile_n = tile_position(tl.program_id(0), tl.num_programs(0) // tiles_n, tiles_n)

    # The rows after the last group count as one more.
    slot = tl.arange(0, SLOTS)
    starts = _offset(ends, slot - 1, GROUPS, m)
    stops = _offset(ends, slot, GROUPS, m)
    tiles = tl.cdiv(tl.maximum(stops - starts, 0), BLOCK_M)
    group = tl.sum((tl.cumsum(tiles, 0) <= tile_m).to(tl.int32))
    if group > GROUPS:
        return
    earlier_tiles = tl.sum(tl.where(slot < group, tiles, 0))
    row = _offset(ends, group - 1, GROUPS, m) + (tile_m - earlier_tiles) * BLOCK_M
    stop = _offset(ends, group, GROUPS, m)
    column = tile_n * BLOCK_N

    if group == GROUPS:
        store(out, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), row, column, stop, n)
        return
    total = product(
        a, b, a_tiles, b_tiles, group, row, column, m, n, 0, k, LOOP, BLOCK_M, BLOCK_N, BLOCK_K
    )
    if biases is not None:
        total = biased(total, biases + group * n, column, n)
    store(out, total, row, column, stop, n)


@triton.jit(do_not_specialize=["k", "k_bucket"])
def grouped_weight_gemm_kernel(
    a: Matrix,
    b: Matrix,
    ends: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    k_bucket: tl.tensor,
    UNIT: tl.constexpr,
    LOOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_m, tile_n = tile_position(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N))
    group = tl.program_id(1)
    # Rounding tells the compiler that loads are aligned, and keeps them so for bad offsets.
    start = _offset(ends, group - 1, group + 1, k) // UNIT * UNIT
    stop = _offset(ends, group, group + 1, k) // UNIT * UNIT
    row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
    total = product(
        a, b, None, None, group, row, column, m, n, start, stop, LOOP, BLOCK_M, BLOCK_N, BLOCK_K
    )
    # An empty group's scales mean nothing, and may not be finite.
    total = tl.where(stop > start, total, 0.0)
    store(out + group.to(tl.int64) * m * n, total, row, column, m, n)


@triton.jit
def _offset(ends: tl.tensor, index: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """0 before the first group and `rows` after the last. Bad offsets stay within bounds."""
    end = tl.load(ends + index, (index >= 0) & (index < groups), 0)
    return tl.where(index < groups, tl.minimum(tl.maximum(end, 0), rows), rows).to(tl.int32)
