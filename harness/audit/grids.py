"""The grid on which a weight's values lie, where nothing says from what they were rounded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import COLUMN, KINDS, ROW, TENSOR
from quantcheck.harness.audit.products import FORMATS, half_a_step, unwatched
from quantcheck.harness.oracle.operand import Operand, block_max
from quantcheck.harness.oracle.rounding import binade, decode, round_nearest, spacing
from quantcheck.harness.spec.formats import Format
from quantcheck.harness.spec.recipes import GIVEN_RULES, Cast, ScaleRule

_TOPS = 3  # a block's largest value has one of so many of the largest codes
_ROWS = 128
_SURE = 10.0  # nats
_WITH_OFFSET = (ROW, *((1, size) for size in (256, 128, 96, 64, 32)))


class Grid(NamedTuple):
    cast: Cast
    has_offset: bool  # its zero point is no whole number of steps
    steps: Tensor  # the distance between each value's neighbours on it
    doubt: Tensor  # how far each value may be from its place, by rounding

    @property
    def is_telling(self) -> bool:
        """Where rounding hides the steps, any values would fit."""
        chance = (2 * self.doubt / self.steps).nan_to_num(1.0).clamp(2.0**-4, 1).log().sum()
        blocks = block_max(self.steps, self.cast).numel()
        return bool(-chance > blocks * math.log(_TOPS + 1) + _SURE)

    def is_nearest_to(self, original: Tensor, values: Tensor) -> bool:
        """Each value is the nearest one, and no block's grid is wider than its values need."""
        reach = [block_max(each.abs(), self.cast) for each in (values, original)]
        slack = block_max(self.steps / 2 + self.doubt, self.cast)
        is_near = ((values - original).abs() <= self.steps / 2 + self.doubt).all()
        return bool(is_near and ((reach[0] - reach[1]).abs() <= slack).all())


def grid_of(
    values: Tensor,
    error: Tensor,
    amax: Tensor,
    dtype: Format,
    first: Sequence[Cast] = (),
    held: Sequence[tuple[int, int]] = (),
) -> Grid | None:
    """The coarsest that fits. `amax` has that of each whole column.

    Scales that are powers of two give one grid in blocks of any size, so `first` decides there.
    A few rows of one size fit a coarser grid too, so blocks come first whose scales are `held`.
    """
    measured = (cast for cast in KINDS.values() if cast.rule not in (*GIVEN_RULES, ScaleRule.NONE))
    offsets = (
        replace(KINDS[f"int{n}-row-zero_point"], block=block)
        for n in (2, 3, 4)
        for block in _WITH_OFFSET
    )

    def rank(each: tuple[Cast, bool]) -> tuple[object, ...]:
        cast, has_offset = each
        is_free = cast.rule.power_of_two
        liked = first.index(cast) if is_free and cast in first else len(first)
        across, along = (-(extent or torch.inf) for extent in cast.block)
        return (
            cast.format.bits,
            has_offset,
            not is_free and cast.block not in held,
            cast.block == COLUMN,
            cast.zero_point,
            not is_free,
            cast.format.mantissa_bits,
            liked,
            across,
            along,
        )

    tried = sorted([*((c, False) for c in measured), *((c, True) for c in offsets)], key=rank)
    doubtful = None
    for cast, has_offset in tried:
        # A few rows rule most of them out.
        may_fit = cast.block[0] > 1 or _grid(values[:4], error[:4], amax, dtype, cast, has_offset)
        if may_fit and (grid := _grid(values, error, amax, dtype, cast, has_offset)):
            if grid.is_telling:
                return grid
            doubtful = doubtful or grid
    return doubtful


def lies_on_a_grid(matrix: Tensor) -> bool:
    return telling_grid(matrix) is not None


def telling_grid(matrix: Tensor) -> Grid | None:
    """Of values that may have been quantised, and are held decoded."""
    with unwatched():
        values = matrix.detach().flatten(1)[:_ROWS].cpu().double()
        if (
            matrix.dtype not in FORMATS
            or not values.isfinite().all()
            or len(values[0].unique()) < 3
        ):
            return None
        error = values.abs() * half_a_step(dtype := FORMATS[matrix.dtype])
        grid = grid_of(
            values, error, matrix.detach().flatten(1).abs().amax(dim=0).cpu().double(), dtype
        )
        return grid if grid and grid.is_telling else None


def _grid(
    values: Tensor, error: Tensor, amax: Tensor, dtype: Format, cast: Cast, has_offset: bool
) -> Grid | None:
    if cast.block == TENSOR and cast.zero_point:
        return None
    spread = Operand(values, cast).spread
    lift = values.abs().max()  # `block_max` pads with zeros
    high, low = (sign * (block_max(sign * values + lift, cast) - lift) for sign in (1, -1))
    high = block_max(amax[None], cast) if cast.block in (TENSOR, COLUMN) else high
    # A scale that is measured from a rounded value is off by as much.
    reach = 2 * spread(torch.maximum(high, -low)) if has_offset else values.abs()
    doubt, shifted = error + 3 * half_a_step(dtype) * reach, values - spread(low) * has_offset
    steps, fitted = torch.zeros_like(values), (high == 0) & (low == 0)
    for tried, scale in enumerate(map(spread, _scales(low, high, cast, has_offset))):
        if tried == 1 and _reaches_its_top(cast) and fitted.double().mean() < 1 / 4:
            return None
        codes = round_nearest((shifted / scale).nan_to_num(0.0), cast.format)
        fits = block_max(((shifted - codes * scale).abs() > doubt).double(), cast) == 0
        gaps = scale if cast.format.is_integer else spacing(codes, cast.format) * scale
        if cast.block[0] != 1 and not _rows_agree(
            values, codes * scale * (doubt < gaps / 2), error
        ):
            continue
        steps, fitted = torch.where(spread(fits & ~fitted), gaps, steps), fitted | fits
        if fitted.all():
            return Grid(cast, has_offset, steps, doubt)
    return None


def _reaches_its_top(cast: Cast) -> bool:
    """In most blocks. Without its largest codes, E2M1 is a grid of integers."""
    return not cast.format.is_integer and not cast.rule.power_of_two and cast.block != TENSOR


def _rows_agree(values: Tensor, places: Tensor, error: Tensor) -> bool:
    """Rows of one size have scales that differ by less than a rounding, which a mean shows."""
    squares = places.square().sum(dim=1)
    gains = (values * places).sum(dim=1) / squares
    allowed = (error * places).norm(dim=1) / squares
    return not ((gains - gains.nanmedian()).abs() > allowed + allowed.nanmedian()).any()


def _scales(low: Tensor, high: Tensor, cast: Cast, has_offset: bool) -> Iterator[Tensor]:
    fmt, amax = cast.format, torch.maximum(high, -low)
    if cast.zero_point:
        span = high - low if has_offset else high.clamp(min=0) - low.clamp(max=0)
        yield from (
            span / ((1 << fmt.bits) - 1 - fewer) for fewer in range(min(_TOPS, fmt.bits - 1))
        )
    elif cast.rule.power_of_two:
        yield from (binade(amax) * 2.0 ** (up - fmt.max_exponent) for up in (0, 1))
    elif fmt.is_integer:
        yield from (
            amax / (fmt.max + more)
            for more in (0, 1, *range(-1, -_TOPS, -1))
            if 2 * (fmt.max + more) > fmt.max + 1 or more >= 0
        )
    else:
        codes = decode(torch.arange(1 << fmt.bits - 1), fmt)
        yield from (amax / top for top in codes[codes.isfinite()].flip(0)[:_TOPS])
