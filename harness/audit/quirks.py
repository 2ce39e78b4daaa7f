"""What libraries do in a cast beyond the keys of `declare_recipe`, which only an audit accepts."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import Operand, block_amax, block_max
from quantcheck.harness.oracle.scales import Freedoms, Scales, narrow
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.recipes import Cast

# It changes no scale, but has it rounded before its reciprocal is taken, which decides ties.
_NOTHING = 2.0**FLOAT32.min_exponent
# That guard a division. A larger one would be as large as the scale of a usual weight.
_CONSTANTS = (_NOTHING, 1e-8, 1e-12, 1e-10, 1e-9, 1e-7, 2.0**-FLOAT32.mantissa_bits, 1e-6, 1e-5)


@dataclass(frozen=True)
class Quirky(Cast):
    point: int = 0  # the zero point of a static scale
    added: float = 0.0  # to each scale
    adds_to_amax: bool = False  # in the place of the scale
    fills_its_range: bool = False  # the scale is the least with which neither end is clipped
    narrow_point: bool = False  # it is found in the input's dtype, whatever the codes are found in
    # The GEMM rounds the product of the codes and that of the zero points, and then subtracts.
    subtracts_late: bool = False

    @property
    def words(self) -> Iterator[str]:
        if self.static_scale and self.zero_point:
            yield f"the zero point {self.point}"
        if self.fills_its_range:
            yield "the least scale that clips nothing"
        if self.added > _NOTHING:
            yield f"{self.added:.3g} added to {'amax' if self.adds_to_amax else 'the scale'}"
        if self.narrow_point:
            yield "zero points in the input's dtype"
        if self.subtracts_late:
            yield "zero points subtracted after rounding"


def quirky(cast: Cast, **quirks: Any) -> Quirky:
    return Quirky(**{each.name: getattr(cast, each.name) for each in fields(cast)} | quirks)


def adds(cast: Cast) -> bool:
    return isinstance(cast, Quirky) and bool(cast.added)


def subtracts_late(cast: Cast) -> bool:
    return isinstance(cast, Quirky) and cast.subtracts_late


def has_odd_points(cast: Cast) -> bool:
    return isinstance(cast, Quirky) and (cast.narrow_point or cast.subtracts_late)


def fills_its_range(cast: Cast) -> bool:
    return isinstance(cast, Quirky) and cast.fills_its_range


def is_rare(cast: Cast) -> bool:
    return adds(cast) or fills_its_range(cast) or has_odd_points(cast)


def with_a_constant(cast: Cast) -> Cast:
    """In a list of casts, it stands for all constants."""
    return quirky(cast, added=_CONSTANTS[0], adds_to_amax=False)


def as_listed(cast: Cast) -> Cast:
    return with_a_constant(cast) if adds(cast) else cast


def with_each_constant(cast: Cast) -> Iterator[Cast]:
    return (quirky(cast, added=c, adds_to_amax=to) for to in (False, True) for c in _CONSTANTS)


def operand_of(matrix: Tensor, cast: Cast, **more: Any) -> Operand:
    return (_QuirkyOperand if isinstance(cast, Quirky) else Operand)(matrix, cast, **more)


class _QuirkyOperand(Operand):
    cast: Quirky

    def __init__(self, matrix: Tensor, cast: Cast, **more: Any) -> None:
        super().__init__(matrix, cast, **more)
        if self.cast.fills_its_range:
            values = self.unquantised
            amax = block_max(torch.maximum(values, values * (cast.max / cast.min)), cast)
            self.measured = amax, amax.max()
        if self.cast.added:
            amax = self.measured[0] if self.measured else block_amax(self.unquantised, cast)
            unit = 1.0 if self.cast.adds_to_amax else cast.target
            amax = narrow(narrow(amax / unit, cast) + self.cast.added, cast) * unit
            self.measured = amax, amax.max()

    def _zero_points(self, matrix: Tensor, scales: Scales, freedoms: Freedoms) -> Tensor:
        if self.cast.static_scale:
            return torch.full_like(scales.decode, self.cast.point)
        if self.cast.narrow_point:
            freedoms = replace(freedoms, narrowed="all", wide_point=True)
        return super()._zero_points(matrix, scales, freedoms)
