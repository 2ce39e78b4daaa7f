"""The GEMM kernel."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels.launch_triton import (
    FUSED,
    autotuned,
    bucket,
    can_describe,
    descriptor,
    on_device_of,
)
from quantcheck.reference_impl.kernels.operands import Operand, data_of, summed_length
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


def launch(
    a: Operand,
    b: Operand,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    fast_accumulation: bool,
    tuning: Tuning,
) -> Tensor:
    m, n, k = len(data_of(a)), len(data_of(b)), summed_length(a)
    out = data_of(a).new_empty((m, n), dtype=out_dtype)
    tiles, loop = plan(a, fast_accumulation, tuning)
    key, may_describe = ("m_bucket", "n", "k_bucket", "LOOP"), can_describe(data_of(a), data_of(b))
    kernel = autotuned(gemm_kernel, tiles, key, may_describe, **OPERAND_TILES, out_tiles=_out_tiles)

    def grid(chosen: dict[str, int]) -> tuple[int]:
        count = triton.cdiv(m, chosen["BLOCK_M"]) * triton.cdiv(n, chosen["BLOCK_N"])
        if chosen["RESIDENT"]:
            count = min(count, chosen["RESIDENT"] * hardware.multiprocessors(out.device))
        return (count,)

    bias = None if bias is None else bias.contiguous()
    with on_device_of(out):
        kernel[grid](
            as_matrix(a), as_matrix(b), bias, out, m, n, k, bucket(m), bucket(k), loop, **FUSED
        )
    return out


def _out_tiles(launch: Mapping[str, Any]) -> Any:
    """Half tiles of 16-bit values, which leave the shared memory for one more stage of loads."""
    out = launch["out"]
    if out.itemsize != 2 or not can_describe(out):
        return None
    return descriptor(launch, out, launch["BLOCK_M"], launch["BLOCK_N"] // 2)


@triton.jit(do_not_specialize=["m", "m_bucket", "k_bucket"])
def gemm_kernel(
    a: Matrix,
    b: Matrix,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    m_bucket: tl.tensor,
    k_bucket: tl.tensor,
    LOOP: tl.constexpr,
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    out_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    # Flattened, a persistent program loads its next tile while it stores this one.
    turns = tl.cdiv(tiles_m * tiles_n - tl.program_id(0), tl.num_programs(0)) if RESIDENT else 1
    for turn in tl.range(turns, flatten=RESIDENT > 0):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        total = product(
            a, b, a_tiles, b_tiles, 0, row, column, m, n, 0, k, LOOP, BLOCK_M, BLOCK_N, BLOCK_K
        )
        if bias is not None:
            total = biased(total, bias, column, n)
        if out_tiles is None:
            store(out, total, row, column, m, n)
        else:
            halves = tl.reshape(total.to(out.dtype.element_ty), (BLOCK_M, 2, BLOCK_N // 2))
            left, right = tl.split(tl.permute(halves, (0, 2, 1)))
            out_tiles.store([row, column], left)
            out_tiles.store([row, column + BLOCK_N // 2], right)
