"""A GEMM operand, and every legal result of quantising it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.oracle.accumulation import AccumulationError, accumulation_error
from quantcheck.harness.oracle.rounding import round_nearest, round_ties_away, single, spacing
from quantcheck.harness.oracle.scales import (
    SCALES,
    Context,
    Freedoms,
    Scales,
    at_the_bottom,
    beside_nonfinite,
    narrow,
    nudge,
    orders,
    roundings,
    rounds_by_block,
)
from quantcheck.harness.spec.formats import BFLOAT16, E8M0, FLOAT32
from quantcheck.harness.spec.instructions import Accumulator
from quantcheck.harness.spec.recipes import Cast, ScaleRule

_LAST_BITS = 2.0**-19
_HADAMARD_SIGNS = "+++-+------+-+--"
HADAMARD_RUN = len(_HADAMARD_SIGNS)


@dataclass(frozen=True)
class Quantization:
    """One legal result. All but `scales` have the operand's shape."""

    cast: Cast
    freedoms: Freedoms
    scaled: Tensor  # saturated, and not yet rounded. It counts from the zero point
    decode: Tensor
    scales: Tensor
    shift: Tensor | None = None  # each value's zero point

    @functools.cached_property
    def codes(self) -> Tensor:
        return _rounded(self.scaled, self.cast)

    @functools.cached_property
    def values(self) -> Tensor:
        """What it decodes to; under stochastic rounding, on average."""
        return (self.scaled if self.cast.stochastic else self.codes) * self.decode

    @property
    def smallest_normal(self) -> Tensor:
        fmt = self.cast.format
        return self.decode if fmt.is_integer else self.decode * 2.0**fmt.min_exponent

    def terms(self, values: Tensor) -> list[Tensor]:
        """What a kernel may sum in their place: the stored codes, and the zero points apart."""
        if self.shift is None:
            return [values]
        return [values + self.shift * self.decode, self.shift * self.decode]

    def rows(self, index: Tensor) -> "Quantization":
        """For a GEMM, which does not read `scales`."""
        shift = None if self.shift is None else self.shift[index]
        return replace(self, scaled=self.scaled[index], decode=self.decode[index], shift=shift)

    def part(self, axis: int, of: tuple[int, int]) -> "Quantization":
        """For a GEMM: the one with that index, of that many."""
        index, count = of
        scaled, decode = (each.chunk(count, axis)[index] for each in (self.scaled, self.decode))
        shift = None if self.shift is None else self.shift.chunk(count, axis)[index]
        return replace(self, scaled=scaled, decode=decode, shift=shift)

    def neighbours(self) -> tuple[Tensor, Tensor]:
        gap = spacing(self.scaled, self.cast.format)
        return (self.scaled / gap).floor() * gap, (self.scaled / gap).ceil() * gap

    def randomness(self) -> tuple[Tensor, Tensor]:
        """Each value's variance under stochastic rounding, and its two outcomes' distance."""
        below, above = self.neighbours()
        variance = (above - self.scaled) * (self.scaled - below) * self.decode**2
        return variance, (above - below) * self.decode

    def drawn(self, rng: torch.Generator) -> "Quantization":
        """One outcome of stochastic rounding."""
        below, above = self.neighbours()
        chance = torch.rand(below.shape, generator=rng, dtype=torch.float64)
        codes = torch.where(chance * (above - below) < self.scaled - below, above, below)
        return replace(self, scaled=codes)


def product_error(
    a: Quantization,
    b: Quantization,
    held: tuple[Tensor, Tensor],
    accumulator: Accumulator,
    repeats: Tensor | None = None,
) -> AccumulationError:
    """For `held`, their values as the kernel holds them."""
    smallest_normals = a.smallest_normal, b.smallest_normal
    pairs = itertools.product(a.terms(held[0]), b.terms(held[1]))
    errors = [accumulation_error(x, y, accumulator, smallest_normals, repeats) for x, y in pairs]
    return AccumulationError(*(functools.reduce(torch.add, e) for e in zip(*errors, strict=True)))


class Operand:
    """A float64 matrix to be quantised, with the summed dimension last.

    `measured` gives the blocks' amaxes and the tensor's, where they come from other values.
    """

    repeats: Tensor | float = 1.0  # for how many equal columns each of its own stands

    def __init__(
        self,
        matrix: Tensor,
        cast: Cast,
        *,
        columnwise: bool = False,
        earlier_amax: float = 0.0,
        measured: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.cast, self.measured = cast, measured
        self.rotated = columnwise and cast.hadamard
        self.earlier_amax = earlier_amax
        matrix = self.unrotated = (matrix.t() if columnwise else matrix).double().contiguous()
        self.unquantised = rotate(matrix) if self.rotated else matrix
        self.is_used = False  # whether anything has asked for its quantised values
        self._distinct: list[Quantization] = []
        self._other_ties: dict[Freedoms, list[Tensor]] = {}

    def legal(self, bottom: Freedoms | None = None) -> Iterator[Quantization]:
        """Every legal result, beginning with the recipe as written. Or those with that `bottom`."""
        bottoms = self.bottoms if bottom is None else [bottom]
        return map(self.quantize, self._freedoms(roundings(self.cast.rule), bottoms))

    @functools.cached_property
    def bottoms(self) -> list[Freedoms]:
        """The legal ways with small scales, in each order. One of them holds for all blocks."""
        amax = torch.tensor(self.earlier_amax, dtype=torch.float64)
        if self.cast.rule is not ScaleRule.DELAYED:
            amax = block_amax(self.unquantised, self.cast)
        return [
            way | order for way in at_the_bottom(self.cast, amax) for order in orders(self.cast)
        ]

    def with_other_ties(self, quantization: Quantization) -> list[Tensor]:
        """Its values under each arithmetic, where each block may have any of them.

        Those combinations are too many for `distinct`.
        """
        if quantization.freedoms not in self._other_ties:
            every = roundings(self.cast.rule) if rounds_by_block(self.cast) else ()
            ways = [_combined(each, quantization.freedoms) for each in every]
            if self.rotated and quantization.freedoms.round_rotation:
                ways += [replace(quantization.freedoms, rotation_error=sign) for sign in (1, -1)]
            self._other_ties[quantization.freedoms] = [self.quantize(way).values for way in ways]
        return [quantization.values, *self._other_ties[quantization.freedoms]]

    def ambiguity(self, quantization: Quantization) -> Tensor:
        """How far each value can move if its block breaks a tie the other way."""
        others = torch.stack(self.with_other_ties(quantization))
        return (others - quantization.values).abs().nan_to_num(0.0).amax(dim=0)

    def distinct(self) -> Iterator[Quantization]:
        """The legal results that differ by more than a scale's last bits. Lazy, and cached."""
        for index in itertools.count():
            while index == len(self._distinct):
                if not self._untried:
                    return
                candidate = self.quantize(self._untried.pop(0))
                if not any(alike(candidate.values, known.values) for known in self._distinct):
                    self._distinct.append(candidate)
            yield self._distinct[index]

    @functools.cached_property
    def _untried(self) -> list[Freedoms]:
        arithmetic = [Freedoms()] if rounds_by_block(self.cast) else roundings(self.cast.rule)
        return list(self._freedoms(arithmetic, self.bottoms))

    def quantize(self, freedoms: Freedoms) -> Quantization:
        cast, matrix, self.is_used = self.cast, self.unquantised, True
        if cast.rule is ScaleRule.NONE:
            ones = torch.ones_like(matrix)
            return Quantization(cast, freedoms, matrix, ones, ones[:1, :1])
        if self.rotated:
            if freedoms.rotation_error:
                matrix = matrix + freedoms.rotation_error * _rotation_error(self.unrotated)
            matrix = round_nearest(matrix, BFLOAT16) if freedoms.round_rotation else single(matrix)
        scales = self._scales(matrix, freedoms)
        decode = self.spread(scales.decode)
        if not cast.zero_point:
            scaled = self._scaled(matrix, scales, freedoms, self.spread)
            scaled = self._saturated(scaled, cast.min, cast.max)
            return Quantization(cast, freedoms, scaled, decode, scales.stored)
        # Libraries add a zero point before or after rounding, so a tie may go either way.
        scales = scales._replace(exact=torch.zeros_like(scales.exact))
        points = self._zero_points(matrix, scales, freedoms)
        scaled, shift = self._scaled(matrix, scales, freedoms, self.spread), self.spread(points)
        if freedoms.shifts_first:
            scaled = _rounded(_worked(scaled + shift, cast, freedoms), cast) - shift
        scaled = self._saturated(scaled, cast.min - shift, cast.max - shift)
        return Quantization(cast, freedoms, scaled, decode, scales.stored, shift)

    def _zero_points(self, matrix: Tensor, scales: Scales, freedoms: Freedoms) -> Tensor:
        cast = self.cast
        dividing = (
            replace(freedoms, narrowed="all") if freedoms.narrowed == "reciprocal" else freedoms
        )
        below = self._scaled(_block_depth(matrix, cast), scales, dividing, lambda each: each)
        points = cast.min + below
        points = single(points) if freedoms.wide_point else _worked(points, cast, freedoms)
        return points.nan_to_num(0.0).round().clamp(cast.min, cast.max)

    def _scaled(
        self, values: Tensor, scales: Scales, freedoms: Freedoms, spread: Callable[[Tensor], Tensor]
    ) -> Tensor:
        divides = freedoms.divide or _has_narrow_scales(self.cast)
        if divides and freedoms.narrowed not in ("stored", "encode", "reciprocal"):
            scaled = values / spread(nudge(scales.decode, freedoms.scale_ulps, scales.exact))
            scaled = torch.where(spread(scales.decode) == 0, values * FLOAT32.max, scaled)
        else:
            scaled = values * spread(nudge(scales.encode, freedoms.scale_ulps, scales.exact))
        return _worked(scaled, self.cast, freedoms)

    def _saturated(self, scaled: Tensor, lowest: Any, highest: Any) -> Tensor:
        if not self.cast.format.has_nan:
            # A GPU's conversion of a NaN gives 0 for an integer, or else the maximum.
            scaled = scaled.nan_to_num(0.0 if self.cast.format.is_integer else self.cast.max)
            if self.cast.keeps_nan:
                scaled = scaled.masked_fill_(self.unquantised.isnan(), torch.nan)
        return scaled.clamp(lowest, highest)

    def reach_of_nonfinite(self) -> Tensor:
        """The blocks that share a scale with a NaN or an infinity."""
        holding = self._blocks_holding_nonfinite()
        return holding.any().expand_as(holding) if self.cast.rule.two_level else holding

    def _blocks_holding_nonfinite(self) -> Tensor:
        return block_max((~self.unquantised.isfinite()).double(), self.cast) > 0

    def _freedoms(self, arithmetic: list[Freedoms], bottoms: list[Freedoms]) -> Iterator[Freedoms]:
        """Only those that can matter for this matrix."""
        nonfinite = [Freedoms()]
        if not self.unquantised.isfinite().all():
            nonfinite = beside_nonfinite(self.cast, infinite=bool(self.unquantised.isinf().any()))
        rotations = [Freedoms(), Freedoms(round_rotation=False)][: 1 + self.rotated]
        for choices in itertools.product(arithmetic, bottoms, rotations, nonfinite):
            yield functools.reduce(operator.or_, choices)

    def _scales(self, matrix: Tensor, freedoms: Freedoms) -> Scales:
        if self.measured is None:
            amax = block_amax(matrix, self.cast)
            tensor_amax = amax.max()
        else:
            amax, tensor_amax = self.measured
        if self.cast.zero_point and freedoms.narrowed in ("all", "scale", "reciprocal"):
            amax = narrow(amax, self.cast)
        floor = max(freedoms.amax_floor, self.cast.amax_floor)
        amax, tensor_amax = (each.clamp(min=floor) for each in (amax, tensor_amax))
        tensor_amax = tensor_amax * (torch.nan if freedoms.tensor_nonfinite == "poisons" else 1)
        context = Context(self.cast, freedoms, tensor_amax, self.earlier_amax)
        if freedoms.nonfinite == "ignored":
            return SCALES[self.cast.rule](amax, context)
        holding = self._blocks_holding_nonfinite()
        if freedoms.nonfinite == "flushes" and self.cast.rule.two_level:
            return SCALES[self.cast.rule](torch.where(holding, torch.inf, amax), context)
        scales = SCALES[self.cast.rule](amax, context)
        decode = {"unit_scale": 1.0, "flushes": E8M0.max, "poisons": torch.nan}[freedoms.nonfinite]
        return Scales(
            torch.where(holding, amax.new_tensor(1 / decode), scales.encode),
            torch.where(holding, amax.new_tensor(decode), scales.decode),
            torch.where(holding, amax.new_tensor(decode), scales.stored),
            scales.exact | holding,
        )

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = self.unquantised.shape
        return self.cast.block[0] or rows, self.cast.block[1] or columns

    def spread(self, per_block: Tensor) -> Tensor:
        rows, columns = self.unquantised.shape
        if per_block.shape[1] > 1:
            per_block = per_block.repeat_interleave(self.block[1], dim=1)[:, :columns]
        if per_block.shape[0] > 1:
            per_block = per_block.repeat_interleave(self.block[0], dim=0)[:rows]
        return per_block.expand(rows, columns)


# Gets each quantised copy with its name, and gives the one to use. A diagnosis gives faulty ones.
Suppose = Callable[[str, Operand], Operand]


def as_written(name: str, operand: Operand) -> Operand:
    return operand


def copy_name(operand: str, *, columnwise: bool) -> str:
    return f"the column-wise {operand}" if columnwise else operand


def finite_amax(matrix: Tensor) -> float:
    return float(matrix.abs().nan_to_num(0.0, 0.0).max())


def block_amax(matrix: Tensor, cast: Cast) -> Tensor:
    """Of the finite values. Beside a zero point it is their span, which always holds zero."""
    if cast.zero_point:
        return _block_depth(matrix, cast) + _block_depth(-matrix, cast)
    return block_max(matrix.abs().nan_to_num_(0.0, 0.0), cast)


def _block_depth(matrix: Tensor, cast: Cast) -> Tensor:
    """How far its finite values reach below zero."""
    return block_max((-matrix).nan_to_num_(0.0, 0.0).clamp_(min=0), cast)


def _rounded(scaled: Tensor, cast: Cast) -> Tensor:
    return (round_ties_away if cast.ties_away else round_nearest)(scaled, cast.format)


def _has_narrow_scales(cast: Cast) -> bool:
    return cast.scale_format.bits == BFLOAT16.bits


def _worked(values: Tensor, cast: Cast, freedoms: Freedoms) -> Tensor:
    """The result of one operation, given its exact value."""
    is_narrow = _has_narrow_scales(cast) and freedoms.narrowed not in ("scale", "stored", "nothing")
    return round_nearest(single(values), cast.scale_dtype) if is_narrow else single(values)


def block_max(magnitudes: Tensor, cast: Cast) -> Tensor:
    rows, columns = magnitudes.shape
    height, width = cast.block[0] or rows, cast.block[1] or columns
    if rows % height or columns % width:
        magnitudes = F.pad(magnitudes, (0, -columns % width, 0, -rows % height))
    return magnitudes.reshape(-1, height, magnitudes.shape[1] // width, width).amax(dim=(1, 3))


def _combined(arithmetic: Freedoms, choices: Freedoms) -> Freedoms:
    return replace(
        choices,
        scale_ulps=arithmetic.scale_ulps,
        block_scale_ulps=arithmetic.block_scale_ulps,
        divide=arithmetic.divide,
    )


def rotate(matrix: Tensor) -> Tensor:
    size = len(_HADAMARD_SIGNS)
    rotation = [
        [(-1) ** ((i & j).bit_count() + (sign == "-")) / 4 for j in range(size)]
        for i, sign in enumerate(_HADAMARD_SIGNS)
    ]
    return (matrix.reshape(-1, size) @ matrix.new_tensor(rotation)).view(matrix.shape)


def _rotation_error(matrix: Tensor) -> Tensor:
    """How far float32 may sum a run of bfloat16 values wrongly, in any order. Mostly it cannot."""
    runs = matrix.reshape(-1, HADAMARD_RUN).abs()
    total = runs.sum(dim=1, keepdim=True)
    finest = spacing(runs, BFLOAT16).masked_fill(runs == 0, math.inf).amin(dim=1, keepdim=True)
    half_a_step = 2.0 ** -(FLOAT32.mantissa_bits + 1)
    error = torch.where(total * half_a_step > finest, (HADAMARD_RUN - 1) * half_a_step * total, 0.0)
    return (error / math.sqrt(HADAMARD_RUN)).expand_as(runs).reshape(matrix.shape)


def alike(first: Tensor, second: Tensor) -> bool:
    """But for a scale's last bits."""
    excess = float((first - second).abs_().sub_(second.abs(), alpha=_LAST_BITS).max())
    if math.isnan(excess):
        return torch.allclose(first, second, rtol=_LAST_BITS, atol=0, equal_nan=True)
    return excess <= 0
