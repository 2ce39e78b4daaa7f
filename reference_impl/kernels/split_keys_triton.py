"""Sharing a sequence's keys between programs, where its queries alone would leave a GPU idle.

Each program stores the state of its online softmax. The last to arrive merges them all, in their
order, so the result does not depend on which that was.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from quantcheck.reference_impl import hardware

_FEWEST_KEYS = 256  # in a share. With fewer, merging costs more than sharing saves
_MERGED_AT_ONCE = tl.constexpr(4)


class Shares(NamedTuple):
    totals: Any  # [shares, rows, size]
    statistics: Any  # [shares, rows, 2]: the largest score, and the sum of the weights
    arrivals: Any  # one count for each tile


def shares_for(launch: Mapping[str, Any]) -> Shares | None:
    """Enough for the resident programs that the launch has chosen. A lone share needs no room."""
    if not launch["RESIDENT"]:
        return None
    like, key_heads, sequences = launch["query"].data, launch["key_heads"], launch["sequences"]
    rows = launch["tokens"] * launch["GROUP"]
    tiles = rows // launch["BLOCK_M"]
    wanted = launch["RESIDENT"] * hardware.multiprocessors(like.device)
    busy = max(tiles, sequences, 1) * key_heads
    count = max(min(wanted // busy, launch["slots"] // _FEWEST_KEYS), 1)
    if count == 1:
        key_heads = 0
    return Shares(
        like.new_empty((count, rows * key_heads, launch["PADDED_SIZE"]), dtype=torch.float32),
        like.new_empty((count, rows * key_heads, 2), dtype=torch.float32),
        like.new_zeros((tiles + sequences + 1) * key_heads, dtype=torch.int32),
    )


@triton.jit
def merged(
    shares: Shares, state: tl.tuple, row: tl.tensor, wanted: tl.tensor, rows: tl.tensor
) -> Any:
    """Whether this program is its tile's last and, if so, the sums of weights and of values."""
    largest, weight_sum, total = state
    SIZE: tl.constexpr = total.shape[1]
    columns = tl.arange(0, SIZE)[None, :]
    own = tl.program_id(1) * rows + row
    tl.store(shares.totals + own[:, None] * SIZE + columns, total, wanted[:, None])
    tl.store(shares.statistics + 2 * own, largest, wanted)
    tl.store(shares.statistics + 2 * own + 1, weight_sum, wanted)
    tl.debug_barrier()  # one thread reports for all
    arrived = tl.atomic_add(shares.arrivals + tl.program_id(0), 1, sem="acq_rel")
    is_last = arrived == tl.num_programs(1) - 1

    largest = tl.full(largest.shape, float("-inf"), tl.float32)
    weight_sum, total = tl.zeros_like(weight_sum), tl.zeros_like(total)
    count = tl.where(is_last, tl.num_programs(1), 0)
    for share in tl.range(count, loop_unroll_factor=_MERGED_AT_ONCE):
        theirs = share * rows + row
        # Past the multiprocessor's own cache, which others' stores do not reach.
        top = tl.load(shares.statistics + 2 * theirs, wanted, 0.0, cache_modifier=".cg")
        weight = tl.load(shares.statistics + 2 * theirs + 1, wanted, 0.0, cache_modifier=".cg")
        pointers = shares.totals + theirs[:, None] * SIZE + columns
        part = tl.load(pointers, wanted[:, None], 0.0, cache_modifier=".cg")
        new_largest = tl.maximum(largest, top)
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        decay, gain = tl.exp2(largest - shift), tl.exp2(top - shift)
        largest = new_largest
        weight_sum = weight_sum * decay + weight * gain
        total = total * decay[:, None] + part * gain[:, None]
    return is_last, weight_sum, total
