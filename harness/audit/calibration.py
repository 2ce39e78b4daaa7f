"""Telling a wrong scale from calibration, in a weight that is not the nearest rounding.

A method chooses codes, and the error that it leaves is unrelated to the values that it has not
clipped. A wrong scale leaves one that grows with them. The exception is a scale that is fitted to
the codes by least squares, which shrinks the weight by the square of its relative error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import Operand, block_max
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.formats import BFLOAT16
from quantcheck.harness.spec.recipes import Cast

ROUNDED = 2.0 ** -(BFLOAT16.mantissa_bits + 1)  # a stored scale, relative to itself
_UNCLIPPED = 0.9  # of the ends of a block's values
_MOSTLY_ZEROS = 0.75  # the gain of such a row
_SIGMAS = 5.0
NEAR = 3.0  # times the error of the nearest rounding


class Gain(NamedTuple):
    """Of all values, with the limits between which a method's choice of codes leaves it."""

    value: float
    lowest: float
    highest: float
    if_fitted: float  # the lowest, for scales that were fitted by least squares

    @property
    def shrinkage(self) -> float:
        """It is 1 at the lowest."""
        return (1 - self.value) / (1 - self.lowest)


class Errors:
    """Of a run of rows, where they are not clipped."""

    def __init__(self, values: Tensor, original: Tensor, nearest: Tensor, cast: Cast) -> None:
        inside = unclipped(values, original, cast)
        # Beside an outlier, even the nearest rounding may turn most of a row into zeros.
        inside &= ~(gains_of_rows(nearest * inside, original * inside) < _MOSTLY_ZEROS)[:, None]
        self._original, self._errors = original * inside, (values - original) * inside
        self._nearest_errors = (nearest - original) * inside
        self._whole_gain = float((values * original).sum() / original.square().sum())
        self._length = cast.block[1] if cast.block[1] > 1 else values.shape[1]
        # Of one rounding, where the steps grow with the values.
        self._relative_variance = (
            0.0 if cast.format.is_integer else 4.0**-cast.format.mantissa_bits / 12
        )

    def gain(self, layers: int = 1) -> Gain:
        """Where the original has another layer's fitted factors, it has two layers' biases."""
        along, size, chance, noise = (
            float(each.sum()) for each in self._sums(self._errors, self._length)
        )
        size = size or 1.0
        # A coarse grid has a bias of its own, which the nearest rounding shows for its own steps.
        bias = layers * float((self._nearest_errors * self._original).sum()) / size
        value, slack = 1 + along / size, ROUNDED + _SIGMAS * chance**0.5 / size
        # GPTQ makes up for what it has clipped, by enlarging other values a little.
        made_up = min(max(value - self._whole_gain, 0.0), noise / size / 4)
        lowest, highest = 1 + min(bias, 0.0) - slack, 1 + max(bias, 0.0) + slack + made_up
        return Gain(value, lowest, highest, lowest - layers * noise / size)

    def of_rows(self) -> str | None:
        """Words for those that have gains of their own."""
        usual_gain = self.gain().value - 1
        errors = self._errors - usual_gain * self._original
        along, size, *_ = self._sums(errors, errors.shape[1])
        gains = (along / size).nan_to_num(0.0)
        *_, chance, noise = self._sums(errors - gains[:, None] * self._original, errors.shape[1])
        # What is left after that fit says too little of a row's few largest values.
        chance += noise * size / (self._original != 0).sum(dim=1)
        chance += self._relative_variance * (self._original**4).sum(dim=1)
        if (wrong := along.abs() > ROUNDED * size + noise + _SIGMAS * chance.sqrt()).any():
            low, high = (1 + usual_gain + gains[wrong]).aminmax()
            rows = f"{int(wrong.sum())} of {len(wrong)} rows"
            return f"its weight has gains of {low:.3g} to {high:.3g} in {rows}"
        return None

    def of_blocks(self) -> str | None:
        errors = self._errors - (self.gain().value - 1) * self._original
        along, size, chance, noise = self._sums(errors, self._length)
        seen, usual = (float((each / size).nansum()) for each in (along**2, chance))
        # As in a row, a block's own noise may shrink it.
        allowed = float(((ROUNDED + (noise - along**2 / size) / size) ** 2 * size).nansum())
        # A sum of squares, in which errors that offset each other may count twice.
        by_chance = 2 * usual * (1 + _SIGMAS * (2 / size.numel()) ** 0.5)
        if seen > by_chance + allowed:
            off = (seen / float(size.sum())) ** 0.5
            return f"its weight's blocks have gains of their own, which are off by about {off:.1%}"
        return None

    def _sums(self, errors: Tensor, length: int) -> list[Tensor]:
        """For each block: error times original, original squared, the first's variance, noise."""
        along = errors * self._original
        terms = (along, self._original**2, along**2, errors**2)
        padded = (torch.nn.functional.pad(each, (0, -each.shape[1] % length)) for each in terms)
        return [each.reshape(-1, length).sum(dim=1) for each in padded]


def gains_of_rows(values: Tensor, original: Tensor) -> Tensor:
    return ((values * original).sum(dim=1) / original.square().sum(dim=1)).nan_to_num(1.0)


def unclipped(values: Tensor, original: Tensor, cast: Cast) -> Tensor:
    spread = Operand(values, cast).spread
    top, bottom = (s * _UNCLIPPED * spread(block_max(s * values, cast)) for s in (1, -1))
    # GPTQ puts zeros for an input feature that it has never seen.
    return (original <= top) & (original >= bottom) & values.any(dim=0)


def may_be_passed_on(errors: Tensor, nearest_errors: Tensor, original: Tensor) -> bool:
    """Whether large errors are like those that GPTQ passes on from one column to the others.

    It multiplies the roundings by a triangular matrix with a determinant of 1, so they can grow
    much only in a few directions. Values that are lost or misplaced lie in a few directions too,
    but at least half of their error points against the original.
    """
    usual, nearest = (torch.linalg.svdvals(each).median() for each in (errors, nearest_errors))
    return bool(usual <= NEAR * nearest and -(errors * original).sum() < norm(errors) ** 2 / 4)
