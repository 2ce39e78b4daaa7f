"""Roundings, quantised copies, GEMMs and sums, as nodes of a chain."""

import functools
import math
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain.graph import (
    Again,
    BeforeStoring,
    Node,
    Option,
    Pinned,
    Reading,
    Step,
    Use,
)
from quantcheck.harness.oracle.chain.reductions import reduced
from quantcheck.harness.oracle.chain.rounded import Rounded
from quantcheck.harness.oracle.operand import (
    Operand,
    Quantization,
    Suppose,
    as_written,
    block_amax,
    block_max,
    product_error,
    rotate,
)
from quantcheck.harness.oracle.rounding import round_nearest, single
from quantcheck.harness.oracle.scales import (
    Freedoms,
    at_the_bottom,
    beside_nonfinite,
    orders,
    roundings,
    rounds_by_block,
)
from quantcheck.harness.spec.formats import BFLOAT16, FLOAT32, Format
from quantcheck.harness.spec.instructions import Accumulator
from quantcheck.harness.spec.recipes import GIVEN_RULES, WHOLE, Cast, ScaleRule

_UNMEASURED = (ScaleRule.NONE, *GIVEN_RULES)
_AS_WRITTEN = Freedoms()


def _quantize(
    name: str, cast: Cast, suppose: Suppose, freedoms: Freedoms, matrix: Tensor, *amaxes: Tensor
) -> Quantization:
    if cast.rule is ScaleRule.DELAYED:
        operand = Operand(matrix, cast, earlier_amax=float(amaxes[0]))
    else:
        operand = Operand(matrix, cast, measured=(amaxes[0], amaxes[-1]) if amaxes else None)
    return suppose(name, operand).quantize(freedoms)


def _measure(cast: Cast, matrix: Tensor) -> Tensor:
    """An infinity stays, since only a rounding that overflows can have made it."""
    if cast.zero_point:
        return single(block_amax(matrix, cast))
    return single(block_max(matrix.abs().nan_to_num_(0.0, torch.inf), cast))


def _edges(
    cast: Cast, bottom: Freedoms, nan: Freedoms, matrix: Tensor, *amaxes: Tensor
) -> Freedoms:
    """Only those that matter here, so that trying the others recomputes nothing."""
    if bottom != _AS_WRITTEN and bottom not in at_the_bottom(cast, amaxes[0]):
        bottom = _AS_WRITTEN
    return bottom | nan if nan != _AS_WRITTEN and matrix.isnan().any() else bottom


def _decoded_apart(copy: Quantization, encoding: Tensor, decoding: Tensor) -> Quantization:
    """Inductor may round an amax on its way to only one of the two factors.

    That costs one rounding. With a scale that is a power of two it can cost a factor of two, which
    is never legal.
    """
    if decoding is encoding:
        return copy
    gain = Operand(copy.scaled, copy.cast).spread((decoding / encoding).nan_to_num(1.0, 1.0))
    return replace(copy, decode=copy.decode * gain)


def parts_of(matrix: Node, axis: int, count: int) -> list[Node]:
    def part(index: int, values: Tensor) -> Tensor:
        return values.chunk(count, axis)[index]

    return [Step(functools.partial(part, index), matrix) for index in range(count)]


class Copy(Step):
    """Its results are `Quantization`s."""

    def _equal(self, first: Any, second: Any) -> bool:
        return torch.equal(first.values, second.values)


class _Quantised(Copy):
    """Its inputs are `_edges`, the matrix, then an earlier amax or the measured ones."""

    def __init__(self, name: str, cast: Cast, suppose: Suppose, *inputs: Node) -> None:
        self._name, self._cast = name, cast
        super().__init__(
            functools.partial(_quantize, name, cast, suppose),
            *inputs,
            options=[order | each for order in orders(cast) for each in roundings(cast.rule)],
        )
        self.random |= cast.stochastic
        if not cast.stochastic and cast.rule is not ScaleRule.NONE:
            self.copies += (name,)

    def _affected_by(self, reading: Reading) -> Hashable:
        return (
            self._is_off(reading),
            self._nudge(reading),
            self._cast.stochastic and (reading.draw,),
        )

    def _compute(self, reading: Reading, option: tuple[Any, ...], values: list[Any]) -> Any:
        edges, *values = values
        if self._is_off(reading):
            return Operand(values[0], Cast(FLOAT32, ScaleRule.NONE)).quantize(Freedoms())
        ulps = self._nudge(reading)
        nudged = replace(option[0], scale_ulps=ulps, block_scale_ulps=ulps, divide=False)
        freedoms = nudged if ulps else option[0]
        result = self._function(freedoms | edges, *values)
        if self._cast.stochastic and reading.draw is not None:
            seed = zlib.crc32(self._name.encode()) + reading.draw
            return result.drawn(torch.Generator().manual_seed(seed))
        return result

    def _is_off(self, reading: Reading) -> bool:
        return reading.unquantised or reading.left_out == self._name

    def _nudge(self, reading: Reading) -> int:
        return 4 * reading.sign if reading.loose_ties and rounds_by_block(self._cast) else 0


@dataclass(frozen=True)
class Arithmetic:
    """Builds the nodes for one activation dtype and one accumulator."""

    dtype: Format
    accumulator: Accumulator
    bfloat16_products: bool = False
    suppose: Suppose = as_written
    token_shares: int = 1  # between so many ranks the tokens may be split

    def stored(self, node: Node) -> Node:
        """A value that an eager library writes to memory, and a compiler may not."""
        return Rounded(node, self.dtype, None)

    def fused(self, node: Node) -> Node:
        """A value that only an unfused implementation rounds."""
        return Rounded(node, None, self.dtype)

    def copy(
        self, name: str, source: Node, cast: Cast, earlier: Sequence[float], *, columnwise: bool
    ) -> Node:
        """A `Quantization`. `earlier` has delayed scaling's amax for each form of the source."""
        if columnwise:
            source = Step(lambda matrix: matrix.t().contiguous(), source)
            if cast.hadamard:
                source = Rounded(Step(rotate, source), BFLOAT16, None)
        inputs: list[Node] = [Use(f"{name} cast", source)]
        if cast.rule is ScaleRule.DELAYED:
            amaxes = Step(lambda index: torch.tensor(earlier[index]), options=range(len(earlier)))
            inputs.append(Use(f"{name} history", amaxes))
        elif cast.rule not in _UNMEASURED:
            measure = Step(functools.partial(_measure, cast), BeforeStoring(name, source))
            blocks = Use(f"{name} amax", measure, usually_as=f"{name} cast")
            if cast.block != (WHOLE, WHOLE):
                inputs.append(blocks)
            if cast.block == (WHOLE, WHOLE) or cast.rule.two_level:
                whole = Step(lambda amax: amax.amax(dim=(0, 1), keepdim=True), blocks)
                inputs.append(Pinned(f"{name} amax error", whole) if whole.choices else whole)
        bottoms = at_the_bottom(cast, torch.tensor(2.0**-149))
        nans = beside_nonfinite(cast, infinite=False)
        edges = Step(
            functools.partial(_edges, cast),
            Option("small scales", "edge", bottoms, exception=name),
            Option(
                "NaN", "edge", nans[:1] if cast.rule is ScaleRule.NONE else nans, exception=name
            ),
            *inputs,
        )
        copy = Use(f"{name} scale", _Quantised(name, cast, self.suppose, edges, *inputs))
        if cast.rule is not ScaleRule.AMAX or cast.zero_point or measure.forms == 1:
            return copy
        again = Again(f"{name} decoding amax", blocks)
        return Copy(_decoded_apart, copy, blocks, again)

    def gemm(self, name: str, a: Node, b: Node, bias: Node | None = None) -> Node:
        """`a @ b.T + bias`, from two copies."""
        held = [Use(f"{name} holds {side}", self.dequantised(q)) for side, q in enumerate((a, b))]
        exact = Step(
            lambda first, second, *_: first @ second.t(), *held, a, b, error=self._gemm_error
        )
        product: Node = Use(
            f"{name} scaling", Step(self._scaled_late, exact, a, b, options=(False, True))
        )
        through = [BFLOAT16] if self.bfloat16_products else []
        if bias is not None:
            if self.dtype is FLOAT32:
                bias = Use(f"{name} bias", Rounded(bias, None, BFLOAT16))
            product = Step(torch.add, Rounded(product, None, self.dtype, *through), bias)
        return Rounded(product, self.dtype, None, *through)

    def dequantised(self, copy: Node) -> Node:
        """An emulation may hold it in the activation dtype. The scale's last bits decide ties."""

        def held(error: float | None, operand: Quantization) -> Tensor:
            if error is None:
                return operand.values
            return round_nearest(single(operand.values * (1 + error)), self.dtype)

        errors = () if self.dtype is FLOAT32 else (0.0, SCALING_ERROR, -SCALING_ERROR)
        return Step(held, copy, options=(None, *errors))

    def column_sum(self, name: str, terms: Node, *, in_dtype: bool = False) -> Node:
        """Summed in float32 or, `in_dtype`, row by row in the activation dtype."""
        fmt = self.dtype if in_dtype else FLOAT32

        def error(total: Tensor, rows: Tensor) -> Tensor:
            # Each addition rounds the partial sum, which drifts toward the total and wanders
            # around that. The roundings are independent, except where terms share a sign.
            partial = (total**2 / 3 + (rows**2).sum(dim=0) / 2).sqrt()
            partial = partial.clamp(min=2.0 ** (fmt.min_exponent + 1))  # subnormals are no finer
            roundings = math.sqrt(len(rows)) + rows.sign().sum(dim=0).abs() / 2
            rounding = 2.0 ** -(fmt.mantissa_bits + 2) * partial * roundings
            return rounding + SCALING_ERROR * rows.abs().sum(dim=0)

        def of(rows: Node) -> Node:
            return self.stored(Step(lambda each: each.sum(dim=0), rows, error=error))

        if self.token_shares == 1:
            return of(terms)
        shares = parts_of(terms, 0, self.token_shares)
        return reduced(name, list(map(of, shares)), self.dtype)

    def _gemm_error(
        self, product: Tensor, first: Tensor, second: Tensor, a: Quantization, b: Quantization
    ) -> Tensor:
        return product_error(a, b, (first, second), self.accumulator).typical

    def _scaled_late(self, late: bool, product: Tensor, a: Quantization, b: Quantization) -> Tensor:
        """Scales that are constant along the sum may be applied after a first rounding."""
        if not late or not a.cast.block[1] == b.cast.block[1] == WHOLE:
            return product
        scales = a.decode[:, :1] * b.decode[:, :1].t()
        return round_nearest(product / scales, self.dtype) * scales
