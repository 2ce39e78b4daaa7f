"""One quantised weight of a checkpoint: which tensors hold it, and what they decode to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import TENSOR
from quantcheck.harness.audit.checkpoint.files import Tensors
from quantcheck.harness.oracle.prequantized import read
from quantcheck.harness.oracle.rounding import decode
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E8M0, INT4, INT8, Format
from quantcheck.harness.spec.operand_keys import whole_range
from quantcheck.harness.spec.recipes import WHOLE, Cast, ScaleRule

WIDE = ("BF16", "F16", "F32", "F64")
_CODES = {"F8_E4M3": E4M3, "F8_E4M3FNUZ": E4M3_FNUZ, "F8_E5M2": E5M2, "I8": INT8, "U8": E2M1}
_SCALES = ("_scale", "_scale_inv", "_weight_scale")  # whatever its name, each is a decode factor
_PARTS = (*_SCALES, "_scale_2", "_global_scale", "_zero_point", "_shape", "_g_idx")
_WORD = 32  # bits


class LayoutError(Exception):
    """The tensors of one weight do not belong together."""


class Decoded(NamedTuple):
    """Some rows. All but `scales` have their shape."""

    codes: Tensor  # which count from the zero point
    factors: Tensor
    zero_points: Tensor
    scales: Tensor  # as stored, for each block

    @property
    def values(self) -> Tensor:
        return self.codes * self.factors


@dataclass(frozen=True)
class Stored:
    tensors: Tensors
    data: str  # the name of its codes
    index: tuple[int, ...]  # of its expert, if they are a stack
    shape: tuple[int, int]
    cast: Cast
    scales: Tensor  # as stored
    tensor_scale: float
    zero_points: Tensor | None
    groups: Tensor | None  # of each column, where they are not in order

    def rows(self, start: int, stop: int) -> Decoded:
        data = self.tensors.read(self.data, *self.index, slice(start, stop))
        fmt, (across, along) = self.cast.format, self.cast.block
        codes = (
            _unpacked(data, fmt, self.shape[1]) if data.dtype == torch.int32 else read(data, fmt)
        )
        rows = torch.arange(start, stop) // (across or self.shape[0])
        columns = torch.arange(self.shape[1]) // (along or self.shape[1])
        columns = columns if self.groups is None else self.groups
        scales = _values(self.scales[rows[0] : rows[-1] + 1])
        factors = scales[rows - rows[0]][:, columns] * self.tensor_scale
        if self.zero_points is None:
            return Decoded(codes, factors, codes.new_zeros(()), scales)
        points = self.zero_points[rows][:, columns].double()
        return Decoded(codes - points, factors, points, scales)


def base_of(name: str) -> str:
    """What the original calls it."""
    return name.removesuffix("_packed")


def is_a_part(name: str) -> bool:
    return name.endswith((*_PARTS, "bias"))


def stored(
    tensors: Tensors, name: str, index: tuple[int, ...], declared: Sequence[tuple[int, int]]
) -> Stored:
    """`declared` are the blocks that the checkpoint's configuration names."""
    base, entry = base_of(name), tensors.entries[name]

    def part(*suffixes: str) -> Tensor | None:
        found = next((base + each for each in suffixes if base + each in tensors.entries), None)
        has_each = found and index and tensors.entries[found].shape[:1] == entry.shape[:1]
        return tensors.read(found, *index * bool(has_each)) if found else None

    if (scales := part(*_SCALES)) is None:
        raise LayoutError(f"it has codes in {entry.dtype}, and no scale")
    rows, columns = entry.shape[-2:]
    fmt = _CODES.get(entry.dtype)
    if entry.dtype == "I32" and f"{base}_shape" in tensors.entries:
        words, columns = columns, int(tensors.read(f"{base}_shape")[-1])
        fmt = next((f for f in (INT4, INT8) if math.ceil(columns * f.bits / _WORD) == words), None)
    rule = ScaleRule.AMAX
    if scales.itemsize == 1:
        rule = ScaleRule.NVFP4 if scales.dtype == torch.float8_e4m3fn else ScaleRule.MX_CEIL
    if fmt is None or (fmt is E2M1 and rule is ScaleRule.AMAX):
        raise UsageError(
            f"{name} has an unknown format: {entry.dtype} {list(entry.shape)}, with scales in "
            f"{str(scales.dtype).removeprefix('torch.')}"
        )
    shape = rows, columns * fmt.packed
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    block = _block(shape, scales, declared)
    if (points := part("_zero_point")) is not None and not fmt.is_integer:
        points = None
    if points is not None and points.dtype == torch.int32 and points.numel() < scales.numel():
        points = _unpacked(points.t().contiguous(), fmt, len(scales)).t().to(torch.int8)
    if points is not None and points.numel() != scales.numel():
        raise LayoutError(f"it has {scales.numel()} scales, and {points.numel()} zero points")
    points = points.reshape(scales.shape) if points is not None and points.any() else None
    encode, factor, groups = (
        part("_global_scale"),
        part("_scale_2", "_weight_scale_2"),
        part("_g_idx"),
    )
    if rule.two_level and encode is None and factor is None:
        raise LayoutError("it has NVFP4's block scales, and no scale for the whole tensor")
    tensor_scale = (
        1 / encode.double().max() if encode is not None else 1 if factor is None else factor.max()
    )
    is_ordered = groups is None or groups.numel() != shape[1] or groups.min() < 0
    if groups is not None and not is_ordered and groups.max() >= scales.shape[1]:
        raise LayoutError(f"its g_idx names the group {int(groups.max())} of {scales.shape[1]}")
    cast = Cast(
        fmt,
        rule,
        block,
        zero_point=points is not None,
        range=whole_range(fmt) if fmt.is_integer else None,
    )
    order = None if groups is None or is_ordered else groups.long()
    return Stored(tensors, name, index, shape, cast, scales, float(tensor_scale), points, order)


def _block(
    shape: tuple[int, int], scales: Tensor, declared: Sequence[tuple[int, int]]
) -> tuple[int, int]:
    def grid(block: tuple[int, int]) -> tuple[int, ...]:
        return tuple(math.ceil(size / (n or size)) for size, n in zip(shape, block, strict=True))

    extents = [WHOLE, *(1 << power for power in range(10))]
    usual = [TENSOR, *((1, n) for n in extents), *((n, n) for n in extents[2:])]
    if found := next((each for each in declared or usual if grid(each) == scales.shape), None):
        return found
    wanted = f", and its configuration asks for {list(grid(declared[0]))}" if declared else ""
    raise LayoutError(f"its weight of {list(shape)} has {list(scales.shape)} scales{wanted}")


def _values(scales: Tensor) -> Tensor:
    is_e8m0 = scales.itemsize == 1 and scales.dtype != torch.float8_e4m3fn
    return decode(scales.view(torch.uint8), E8M0) if is_e8m0 else scales.double()


def _unpacked(words: Tensor, fmt: Format, columns: int) -> Tensor:
    """Each code is stored as its distance from the lowest, and the first is in the low bits."""
    fields = (words[..., None] >> torch.arange(0, _WORD, fmt.bits)) & ((1 << fmt.bits) - 1)
    return (fields.flatten(-2)[:, :columns] + whole_range(fmt)[0]).double()
