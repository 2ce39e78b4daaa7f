"""Matrices of about unit scale, each made to expose one kind of fault."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import HADAMARD_RUN
from quantcheck.harness.oracle.rounding import decode, spacing
from quantcheck.harness.oracle.scales import SMALLEST_NORMAL
from quantcheck.harness.spec.formats import E4M3, Format
from quantcheck.harness.spec.recipes import WHOLE, Cast

_SMALLEST_BLOCK = 16
BOTTOM = 2.0**-120  # the gain that `bottom` is made for


@dataclass(frozen=True)
class Canvas:
    rows: int
    columns: int
    cast: Cast
    dtype: Format
    rng: torch.Generator

    def uniform(self, *shape: int) -> Tensor:
        shape = shape or (self.rows, self.columns)
        return torch.rand(shape, generator=self.rng, dtype=torch.float64)

    def signs(self) -> Tensor:
        return (self.uniform() - 0.5).sign()


Pattern = Callable[[Canvas], Tensor]


def gaussian(canvas: Canvas) -> Tensor:
    return torch.randn(canvas.rows, canvas.columns, generator=canvas.rng, dtype=torch.float64)


def positive(canvas: Canvas) -> Tensor:
    """Truncation errors add up when all terms have one sign."""
    return canvas.uniform()


def zeros(canvas: Canvas) -> Tensor:
    return torch.zeros(canvas.rows, canvas.columns, dtype=torch.float64)


def ones(canvas: Canvas) -> Tensor:
    return zeros(canvas) + 1


def last_row_apart(canvas: Canvas) -> Tensor:
    values = -ones(canvas)
    values[-1] = 1
    return values


def identity(canvas: Canvas) -> Tensor:
    """Makes a GEMM show its other operand's quantiser."""
    return torch.eye(canvas.rows, canvas.columns, dtype=torch.float64)


def wrapped_identity(canvas: Canvas) -> Tensor:
    """The identity, repeated until it has reached every row and every column."""
    offset = torch.arange(canvas.rows)[:, None] - torch.arange(canvas.columns)
    return (offset % min(canvas.rows, canvas.columns) == 0).double()


def around_one(canvas: Canvas) -> Tensor:
    return canvas.uniform() + 0.5


def near_one(canvas: Canvas) -> Tensor:
    return canvas.uniform() * 0.4 + 0.8


def rising_rows(canvas: Canvas) -> Tensor:
    return canvas.uniform() * torch.linspace(0, 4, canvas.rows)[:, None]


def faint_blocks(canvas: Canvas) -> Tensor:
    """Runs of rows and of columns that underflow if they share a scale with the others."""
    faint = _faint(canvas.rows)[:, None] | _faint(canvas.columns)
    return gaussian(canvas) * 2.0 ** (faint * (-20 if canvas.dtype.has_wide_range else -3))


def faint_rows(canvas: Canvas) -> Tensor:
    """So far below a norm's eps that it leaves them faint."""
    return gaussian(canvas) * 2.0 ** (
        _faint(canvas.rows)[:, None] * (-28 if canvas.dtype.has_wide_range else -3)
    )


def banded(
    rows: tuple[float, float], columns: tuple[float, float], of: Pattern = gaussian
) -> Pattern:
    """Each pair has a gain for the bands that `faint_blocks` makes faint, and one for the rest.

    Where the other operand is zero outside the bands, a faint band is all that a GEMM sums.
    """

    def pattern(canvas: Canvas) -> Tensor:
        def gains(length: int, inside: float, outside: float) -> Tensor:
            inside = inside if canvas.dtype.has_wide_range else max(inside, 2.0**-3)
            return torch.where(_faint(256)[torch.arange(length) % 256], inside, outside)

        return of(canvas) * gains(canvas.rows, *rows)[:, None] * gains(canvas.columns, *columns)

    return pattern


def unlike_blocks(canvas: Canvas) -> Tensor:
    return patchwork(canvas, octaves=3 if canvas.dtype.has_wide_range else 1.5)


def far_apart_blocks(canvas: Canvas) -> Tensor:
    """Power-of-two scales show their granularity only where a coarser one would underflow."""
    return patchwork(canvas, octaves=12 if canvas.dtype.has_wide_range else 3)


def holes(canvas: Canvas) -> Tensor:
    """Rows, columns and blocks of every size that are all zero."""
    values = gaussian(canvas)
    values[[0, canvas.rows // 2]] = 0
    values[:, 1:2] = values[:, -2:-1] = 0
    values[: canvas.rows // 2, : canvas.columns // 2] = 0
    return values


def peak(value: float, position: int, of: Pattern = gaussian) -> Pattern:
    def pattern(canvas: Canvas) -> Tensor:
        values = of(canvas)
        values.view(-1)[position % values.numel()] = value
        return values

    return pattern


def ties(canvas: Canvas) -> Tensor:
    """Values exactly between two codes, under scales that are exact."""
    fmt = canvas.cast.format
    if not fmt.is_narrow:
        return gaussian(canvas)
    codes = decode(torch.arange(1 << (fmt.bits - 1)), fmt)
    codes = codes[codes < fmt.max]
    midpoints = codes + spacing(codes, fmt) / 2
    return _anchored(canvas, midpoints[(canvas.uniform() * len(midpoints)).long()])


def subnormals(canvas: Canvas) -> Tensor:
    """From a quarter of the smallest code to twice the smallest normal one."""
    fmt = canvas.cast.format
    if not fmt.is_narrow:
        return gaussian(canvas)
    octaves = canvas.uniform() * (fmt.mantissa_bits + 3)
    return _anchored(canvas, 2.0 ** (fmt.min_exponent + 1 - octaves))


def bottom(canvas: Canvas) -> Tensor:
    """Normal numbers whose scale is E8M0's smallest, or overflows float32.

    One corner's blocks are larger, so that a lost block cannot pass as a floor on amax.
    """
    if not canvas.dtype.has_wide_range:
        return gaussian(canvas)
    cast, two_level = canvas.cast, canvas.cast.rule.two_level
    target = cast.target if cast.format.is_narrow else E4M3.max
    target *= cast.rule.stored_as.max if two_level else 1
    largest = max(target / 8, 3)  # in smallest normals. E2M1 needs the 3
    values = (1 + canvas.uniform() * (largest - 1)) * canvas.signs()
    values *= canvas.uniform() > 1 / 32  # a zero is NaN under an infinite scale
    if cast.block != (WHOLE, WHOLE) and not two_level:
        values[-64:, -64:] *= 2**3
        values[-32:, -32:] *= 2**5
    return values * (SMALLEST_NORMAL / BOTTOM)


def under_the_floor(canvas: Canvas) -> Tensor:
    """Within a declared floor and near it, so that any other floor gives other codes."""
    return canvas.uniform() * canvas.signs() * (0.4 * canvas.cast.floor or 1.0)


def bounded(canvas: Canvas) -> Tensor:
    """Below 1, also in each sum of a Hadamard transform."""
    return canvas.uniform() * canvas.signs() / (HADAMARD_RUN if canvas.cast.hadamard else 1)


def _faint(length: int) -> Tensor:
    """A whole block of 16, one of 32 and one of 128."""
    position = torch.arange(length)
    return ((position >= 16) & (position < 64)) | (position // 128 == 1)


def _anchored(canvas: Canvas, magnitudes: Tensor) -> Tensor:
    """Put the format's maximum in every block, along both axes, so that scales are powers of 2."""
    fmt, rule = canvas.cast.format, canvas.cast.rule
    offset = torch.arange(canvas.rows)[:, None] - torch.arange(canvas.columns)
    anchors = offset % min(_SMALLEST_BLOCK, canvas.cast.block[1] or _SMALLEST_BLOCK) == 0
    values = torch.where(anchors, canvas.cast.amax_to or fmt.max, magnitudes) * canvas.signs()
    if rule.two_level:
        values[0, 0] *= rule.stored_as.max
    return values * 2.0 ** (1 - fmt.max_exponent)


def patchwork(canvas: Canvas, octaves: float) -> Tensor:
    """Magnitudes that differ between rows, between columns, and between tiles of two sizes."""

    def exponents(height: int, width: int) -> Tensor:
        grid = canvas.uniform(-(-canvas.rows // height), -(-canvas.columns // width)) * 2 - 1
        grid = grid.repeat_interleave(height, dim=0).repeat_interleave(width, dim=1)
        return grid[: canvas.rows, : canvas.columns]

    lines = exponents(1, canvas.columns) + exponents(canvas.rows, 1)
    tiles = exponents(_SMALLEST_BLOCK, _SMALLEST_BLOCK) + exponents(128, 128)
    return gaussian(canvas) * 2.0 ** (octaves * (lines / 2 + tiles) * 2 / 3)
