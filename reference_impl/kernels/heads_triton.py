"""Loading and storing a head's rows, and decoding those of a quantised cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from quantcheck.reference_impl.kernels.casts_triton import from_e2m1


class Heads(NamedTuple):
    data: Any
    scale: Any
    sequence_stride: int
    row_stride: int
    head_stride: int
    stride: int


class Cache(NamedTuple):
    """Its first axis is the sequence or, where there is a block table, the page."""

    codes: Heads
    scales: Heads  # of each row, or of each run of 16 in NVFP4


@triton.jit
def cached(
    cache: Cache, place: tl.tuple, filled: tl.tensor, q: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """A tile in the queries' dtype, which `factor_of` is still to multiply."""
    PADDED_SIZE: tl.constexpr = q.shape[1]
    if cache.scales.data is None:
        tile = load_rows(cache.codes, place, filled, SIZE, PADDED_SIZE)
    elif cache.codes.scale is None:
        tile = load_rows(cache.codes, place, filled, SIZE, PADDED_SIZE).to(tl.float32)
        tile *= load_rows(cache.scales, place, filled, 1, 1)
    else:
        codes = load_rows(cache.codes, place, filled, SIZE // 2, PADDED_SIZE // 2)
        scales = load_rows(cache.scales, place, filled, SIZE // 16, PADDED_SIZE // 16).to(
            tl.float32
        )
        runs = tl.join(from_e2m1(codes), from_e2m1(codes >> 4))
        runs = tl.reshape(runs, (filled.shape[0], PADDED_SIZE // 16, 16))
        runs *= scales[:, :, None] * tl.load(cache.codes.scale)
        tile = tl.reshape(runs, (filled.shape[0], PADDED_SIZE))
    return tile.to(q.dtype)


@triton.jit
def factor_of(cache: Cache) -> tl.tensor:
    factor = tl.full((), 1.0, tl.float32)
    if cache.scales.data is None and cache.codes.scale is not None:
        factor = tl.load(cache.codes.scale)
    return factor


@triton.jit
def load_rows(
    heads: Heads,
    place: tl.tuple,
    filled: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> tl.tensor:
    inside = filled[:, None] & (tl.arange(0, PADDED_WIDTH) < WIDTH)[None, :]
    return tl.load(pointers(heads, place[0], place[1], place[2], PADDED_WIDTH), inside, 0.0)


@triton.jit
def store_rows(
    heads: Heads,
    rows: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    inside = wanted[:, None] & (tl.arange(0, tile.shape[1]) < WIDTH)[None, :]
    tl.store(pointers(heads, 0, rows, head, tile.shape[1]), tile, inside)


@triton.jit
def pointers(
    heads: Heads, sequence: tl.tensor, rows: tl.tensor, head: tl.tensor, PADDED_SIZE: tl.constexpr
) -> tl.tensor:
    first = heads.data + tl.cast(sequence, tl.int64) * heads.sequence_stride
    starts = first + rows.to(tl.int64) * heads.row_stride + head.to(tl.int64) * heads.head_stride
    return starts[:, None] + tl.arange(0, PADDED_SIZE).to(tl.int64)[None, :] * heads.stride
