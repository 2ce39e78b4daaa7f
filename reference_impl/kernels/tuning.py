"""The generations that the kernels are built for, and the tiles that each chooses from."""

import functools
import importlib.util
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.quantizers.base import Scaling


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    registers: int | None = None  # stops ptxas from spilling to fit a second block on an SM
    described: bool = False  # its copies go through tensor descriptors
    # Programs for each multiprocessor, among which a GEMM's tiles or a sequence's keys are shared
    # out. With 0, each tile has a program of its own.
    resident: int = 0


@dataclass(frozen=True, kw_only=True)
class Tuning:
    fp8: tuple[Tile, ...]  # one accumulator
    two_sums: tuple[Tile, ...]  # each step's sum is added to a second one: `k` must be 128
    wide: tuple[Tile, ...]  # 16-bit operands
    decoding: tuple[Tile, ...]  # MX and NVFP4 blocks, decoded to bfloat16
    microscaled: tuple[Tile, ...] = ()  # and on the instructions for them
    attention: tuple[Tile, ...]  # queries by keys. `k` is not used
    fp8_cache: tuple[Tile, ...] = ()  # more of those, for an unpaged FP8 cache
    delayed_registers: int | None = None  # as a tile's, for delayed scaling's quantiser
    native_blocks: frozenset[Scaling] = frozenset()
    short_accumulator: bool = False  # its FP8 instructions sum in fewer bits than float32 has
    casts_through_float16: bool = False  # which truncates, so values are rounded beforehand
    dtypes: tuple[torch.dtype, ...] = (torch.float8_e4m3fn, torch.float8_e5m2)


# FP8 tiles have at least 64 rows: below that, Triton leaves wgmma for float16 instructions.
_HOPPER = Tuning(
    fp8=(
        Tile(128, 256, 128, 8, 4, described=True, resident=1),
        Tile(128, 256, 128, 8, 4),
        Tile(64, 128, 128, 4, 4),
    ),
    two_sums=(
        Tile(64, 128, 128, 4, 3, described=True),
        Tile(64, 128, 128, 4, 4),
        Tile(64, 64, 128, 4, 6),
    ),
    wide=(
        Tile(128, 256, 64, 8, 4, described=True, resident=1),
        Tile(128, 256, 64, 8, 4),
        Tile(64, 128, 64, 4, 4),
    ),
    decoding=(Tile(128, 128, 64, 8, 3),),
    attention=(
        Tile(128, 128, 0, 8, 3, described=True),
        Tile(128, 64, 0, 8, 3),
        Tile(16, 64, 0, 4, 3, registers=255, resident=2),
    ),
    fp8_cache=(Tile(16, 64, 0, 4, 3, registers=128, resident=4),),
    delayed_registers=128,
    short_accumulator=True,
)
# Larger tiles spill in the epilogue under Triton 3.8.
_BLACKWELL = replace(
    _HOPPER,
    fp8=(Tile(128, 128, 128, 8, 4), Tile(64, 128, 128, 4, 4)),
    two_sums=(Tile(128, 64, 128, 8, 4), Tile(64, 64, 128, 4, 4)),
    microscaled=(Tile(128, 128, 128, 8, 4),),
    fp8_cache=(),
    attention=(Tile(128, 64, 0, 8, 3, registers=255), Tile(16, 64, 0, 4, 2, registers=255)),
    native_blocks=frozenset({Scaling.MX, Scaling.NVFP4}),
    short_accumulator=False,
)
# These have 99 KiB of shared memory for a block, or less.
_SMALL = Tuning(
    fp8=(Tile(128, 128, 128, 8, 3), Tile(64, 64, 128, 4, 3)),
    two_sums=(Tile(128, 128, 128, 8, 3), Tile(64, 64, 128, 4, 3)),
    wide=(Tile(128, 128, 64, 8, 3), Tile(64, 64, 64, 4, 3)),
    decoding=(Tile(64, 128, 64, 8, 2),),
    microscaled=(Tile(128, 128, 128, 8, 2),),
    attention=(Tile(64, 32, 0, 4, 2), Tile(16, 32, 0, 4, 2)),
)
_AMD = replace(
    _SMALL,
    fp8=(Tile(128, 128, 128, 8, 2), Tile(64, 64, 128, 4, 2)),
    two_sums=(Tile(128, 128, 128, 8, 2), Tile(64, 64, 128, 4, 2)),
    wide=(Tile(128, 128, 64, 8, 2), Tile(64, 64, 64, 4, 2)),
)
TUNINGS = MappingProxyType(
    {
        "sm89": replace(_SMALL, short_accumulator=True, casts_through_float16=True),
        "sm90": _HOPPER,
        "sm100": _BLACKWELL,
        "sm120": replace(_SMALL, native_blocks=_BLACKWELL.native_blocks),
        "gfx942": replace(_AMD, dtypes=hardware.FNUZ_DTYPES),
        "gfx950": replace(_AMD, native_blocks=frozenset({Scaling.MX})),
    }
)
_HELD_EVERYWHERE = (torch.bfloat16, torch.float16, torch.uint8)


def tuning_for(like: Tensor, *dtypes: torch.dtype) -> Tuning | None:
    """None where the twin must run: without Triton, on other devices, or for other dtypes."""
    tuning = TUNINGS.get(hardware.architecture(like.device))
    if tuning is None or not has_triton():
        return None
    return tuning if all(d in (*tuning.dtypes, *_HELD_EVERYWHERE) for d in dtypes) else None


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
