"""The attention kernel: an online softmax over tiles of keys.

A tile's rows are (token, head) pairs that share a key-value head, so the cache is read once for
the whole group, and a decoding step still fills several rows.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels.casts_triton import (
    divide,
    from_e8m0,
    nvfp4_block_scales,
    to_e2m1,
    to_fp8,
)
from quantcheck.reference_impl.kernels.heads_triton import (
    Cache,
    Heads,
    cached,
    factor_of,
    pointers,
    store_rows,
)
from quantcheck.reference_impl.kernels.launch_triton import (
    FUSED,
    autotuned,
    bucket,
    can_describe,
    descriptor,
    on_device_of,
)
from quantcheck.reference_impl.kernels.split_keys_triton import merged, shares_for
from quantcheck.reference_impl.kernels.tuning import Tuning

_SMALLEST_DOT = 16
_HEADROOM = tl.constexpr(14)  # float16 holds twice this power of two
_LOG2_E = tl.constexpr(math.log2(math.e))


class Paging(NamedTuple):
    table: Any
    stride: int
    page_size: Any


def launch(
    query: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    starts: Tensor,
    lengths: Tensor,
    causal: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    output: Tensor,
    output_scale: Tensor | None,
    block_scale: Tensor | None,
    output_max: float,
    tuning: Tuning,
    extras: Any,
) -> None:
    """A cache is its codes, and then any scales. `extras` is an `Extras`."""
    (tokens, heads, size), (sequences, slots, key_heads, _) = query.shape, keys[0].shape
    group, paging = heads // key_heads, Paging(None, 0, None)
    if (table := extras.block_table) is not None:
        paging = Paging(table.contiguous(), table.shape[1], tl.constexpr(slots))
        sequences, slots = len(table), table.shape[1] * slots
    key = "rows_bucket", "is_idle", "SIZE", "CAUSAL", "FP8"
    may_describe = table is None and len(keys) == 1 and can_describe(keys[0], values[0])
    kernel = autotuned(
        attention_kernel,
        tuning.attention + tuning.fp8_cache * (table is None and keys[0].itemsize == 1),
        key,
        may_describe,
        key_tiles=_key_tiles,
        value_tiles=_value_tiles,
        shares=shares_for,
    )

    def cache(held: Sequence[Tensor], scale: Tensor | None) -> Cache:
        scales = Heads(held[1] if len(held) > 1 else None, None, *held[-1].stride())
        return Cache(Heads(held[0], scale, *held[0].stride()), scales)

    def grid(chosen: dict[str, Any]) -> tuple[int, int]:
        # Each sequence may end in a partial tile, and so may the tokens after the last.
        tiles = tokens * group // chosen["BLOCK_M"] + sequences + 1
        return tiles * key_heads, 1 if chosen["shares"] is None else len(chosen["shares"].totals)

    with on_device_of(output):
        kernel[grid](
            Heads(query, extras.query_scale, 0, *query.stride()),
            cache(keys, key_scale),
            cache(values, value_scale),
            paging,
            None if extras.sinks is None else extras.sinks.contiguous(),
            Heads(output, output_scale, 0, *output.stride()),
            Heads(block_scale, None, 0, *(output if block_scale is None else block_scale).stride()),
            starts.contiguous(),
            lengths.contiguous(),
            tokens,
            sequences,
            slots,
            key_heads,
            bucket(tokens * group // max(sequences, 1)),
            int(sequences * key_heads < hardware.multiprocessors(output.device)),
            **FUSED,
            GROUP=group,
            SIZE=size,
            PADDED_SIZE=max(triton.next_power_of_2(size), _SMALLEST_DOT),
            SCORE_SCALE=math.log2(math.e) / math.sqrt(size),
            CAUSAL=causal,
            FP8=keys[0].itemsize == 1,
            WINDOW=extras.window,
            SOFT_CAP=extras.soft_cap and extras.soft_cap * math.log2(math.e),
            OUTPUT_MAX=output_max,
            ROUND_FIRST=tuning.casts_through_float16,
        )


def _cache_tiles(name: str, launch: Mapping[str, Any]) -> Any:
    by_head = launch[name].codes.data.transpose(1, 2)
    return descriptor(launch, by_head, launch["BLOCK_N"], launch["PADDED_SIZE"])


_key_tiles, _value_tiles = (functools.partial(_cache_tiles, name) for name in ("keys", "values"))


@triton.jit(
    do_not_specialize=["tokens", "sequences", "slots", "key_heads", "rows_bucket", "is_idle"]
)
def attention_kernel(
    query: Heads,
    keys: Cache,
    values: Cache,
    paging: Paging,
    sinks: tl.tensor,
    output: Heads,
    block_scale: Heads,
    starts: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    key_heads: tl.tensor,
    rows_bucket: tl.tensor,
    is_idle: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    shares: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SCORE_SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    FP8: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    OUTPUT_MAX: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    # Late queries see the most keys, so they go first, in every head.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // key_heads
    key_head = tl.program_id(0) % key_heads
    sequence = _sequence_of(tile, starts, sequences, tokens, GROUP, BLOCK_M)
    start = _start(starts, sequence, sequences, tokens)
    count = _start(starts, sequence + 1, sequences, tokens) - start
    first_row = (tile - start * GROUP // BLOCK_M - sequence) * BLOCK_M
    if first_row < 0 or first_row >= count * GROUP:
        return
    length = tl.load(lengths + sequence, sequence < sequences, 0)
    length = tl.minimum(tl.maximum(length, 0), slots).to(tl.int32)

    rows = first_row + tl.arange(0, BLOCK_M)
    token = rows // GROUP
    head = key_head * GROUP + rows % GROUP
    inside = (token < count)[:, None] & (tl.arange(0, PADDED_SIZE) < SIZE)[None, :]
    q = tl.load(pointers(query, 0, start + token, head, PADDED_SIZE), inside, 0.0)
    if query.scale is not None:
        q = q.to(output.data.dtype.element_ty)
    DTYPE: tl.constexpr = q.dtype
    scale = tl.full((BLOCK_M, 1), SCORE_SCALE, tl.float32) * factor_of(keys)
    if query.scale is not None:
        scale *= tl.load(query.scale)
    # FP8 widens far faster to float16 than to bfloat16, so queries and weights move into its range.
    NARROW: tl.constexpr = FP8 and keys.scales.data is None and tl.bfloat16 == DTYPE
    if NARROW:
        exponent = (
            tl.max(tl.abs(q).to(tl.float32), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
        )
        exponent = tl.maximum(exponent - _HEADROOM, 1)
        q = (q.to(tl.float32) * from_e8m0(254 - exponent)).to(tl.float16)
        scale *= from_e8m0(exponent)
    GAIN: tl.constexpr = 2.0**_HEADROOM if NARROW else 1.0

    # How many keys each row sees. Tiles that every row sees whole need no mask.
    visible = tl.zeros((BLOCK_M,), tl.int32) + length
    if CAUSAL:
        visible = tl.minimum(tl.maximum(length - count + token + 1, 0), length)
    if WINDOW is None:
        earliest = 0
        unmasked = tl.min(visible) // BLOCK_N * BLOCK_N
    else:
        earliest = tl.maximum(tl.min(visible) - WINDOW, 0)  # pages before it may have been freed
        unmasked = earliest // BLOCK_N * BLOCK_N
    begin, end = 0 if WINDOW is None else unmasked, tl.max(visible)
    if shares is not None:
        share = tl.cdiv(end - begin, tl.num_programs(1) * BLOCK_N) * BLOCK_N
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
        unmasked = tl.maximum(tl.minimum(unmasked, end), begin)

    largest = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, PADDED_SIZE), tl.float32)
    for MASKED in tl.static_range(0 if WINDOW is None else 1, 2):
        for first in tl.range(unmasked if MASKED else begin, end if MASKED else unmasked, BLOCK_N):
            slot = first + tl.arange(0, BLOCK_N)
            filled = tl.full((BLOCK_N,), True, tl.int1)
            if MASKED:
                filled = (slot >= earliest) & (slot < length)
            if paging.table is None:
                place = sequence, slot, key_head
            else:
                entries = paging.table + sequence.to(tl.int64) * paging.stride
                page = tl.load(entries + slot // paging.page_size, filled, 0)
                place = page, slot % paging.page_size, key_head
            # A descriptor has no mask, and an unfilled slot may hold NaN.
            if key_tiles is None or MASKED:
                k, v = (
                    cached(keys, place, filled, q, SIZE),
                    cached(values, place, filled, q, SIZE),
                )
            else:
                corner = [sequence, key_head, first, 0]
                k = tl.reshape(key_tiles.load(corner), (BLOCK_N, PADDED_SIZE)).to(q.dtype)
                v = tl.reshape(value_tiles.load(corner), (BLOCK_N, PADDED_SIZE)).to(q.dtype)
            scores = tl.dot(q, k.T) * scale
            if SOFT_CAP is not None:  # cap * tanh(score / cap), in a form that cannot overflow
                scores = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(scores * (2 / SOFT_CAP)) + 1)
            if MASKED:
                seen = slot[None, :] < visible[:, None]
                if WINDOW is not None:
                    seen = seen & (slot[None, :] >= visible[:, None] - WINDOW)
                scores = tl.where(seen, scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)  # no key seen yet
            weights = tl.exp2(scores - shift[:, None])
            decay = tl.exp2(largest - shift)
            largest = new_largest
            weight_sum = weight_sum * decay + tl.sum(weights, 1)
            total = tl.dot((weights * GAIN).to(q.dtype), v, total * decay[:, None])

    # It comes last, since beside it every weight could underflow in float16.
    if sinks is not None:  # noqa: SIM102  (the first is known when it is built)
        if tl.program_id(1) == 0:
            sink = tl.load(sinks + head).to(tl.float32) * _LOG2_E
            highest = tl.maximum(largest, sink)
            shrink = tl.exp2(largest - highest)
            weight_sum = weight_sum * shrink + tl.exp2(sink - highest)
            largest, total = highest, total * shrink[:, None]

    if shares is not None:  # noqa: SIM102  (the first is known when it is built)
        if tl.num_programs(1) > 1:
            state = largest, weight_sum, total
            row = (start + token) * key_heads * GROUP + head
            is_last, weight_sum, total = merged(
                shares, state, row, token < count, tokens * key_heads * GROUP
            )
            if not is_last:
                return
    factor = tl.where(visible > 0, 1.0 / weight_sum, 0.0) * factor_of(values)
    result = (total * (1 / GAIN) * factor[:, None]).to(DTYPE)
    if output.scale is not None:
        encode = divide(1.0, tl.load(output.scale))
        result = result.to(tl.float32)
        if block_scale.data is None:
            result = to_fp8(result * encode, output.data.dtype.element_ty, OUTPUT_MAX, ROUND_FIRST)
        else:
            runs = tl.reshape(result, (BLOCK_M, PADDED_SIZE // 16, 16))
            amax = tl.max(tl.abs(runs).to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True)
            encode, stored = nvfp4_block_scales(amax, encode, ROUND_FIRST)
            store_rows(block_scale, start + token, head, stored, token < count, SIZE // 16)
            result = to_e2m1(tl.reshape(runs * encode[:, :, None], result.shape), None)
    WIDTH: tl.constexpr = SIZE if block_scale.data is None else SIZE // 2
    store_rows(output, start + token, head, result, token < count, WIDTH)


@triton.jit
def _sequence_of(
    tile: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """By bisection: sequence `i` begins at tile `starts[i] * GROUP // BLOCK_M + i`."""
    low = 0
    high = sequences + 1
    while high - low > 1:
        middle = (low + high) // 2
        begun = _start(starts, middle, sequences, tokens) * GROUP // BLOCK_M + middle <= tile
        low = tl.where(begun, middle, low)
        high = tl.where(begun, high, middle)
    return low


@triton.jit
def _start(
    starts: tl.tensor, index: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """The tokens after the last sequence count as one more, with an empty cache."""
    start = tl.load(starts + index, index <= sequences, tokens)
    return tl.minimum(tl.maximum(start, 0), tokens).to(tl.int32)
