"""One GEMM that a layer has computed, cut down to a sample that the oracle judges."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import TENSOR, Pair
from quantcheck.harness.audit.departures import Rows
from quantcheck.harness.audit.quirks import fills_its_range, operand_of, subtracts_late
from quantcheck.harness.compat import dispatch
from quantcheck.harness.oracle.accumulation import AccumulationError
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.limits import Limits
from quantcheck.harness.oracle.operand import Operand, Quantization, block_max
from quantcheck.harness.oracle.rounding import round_nearest
from quantcheck.harness.oracle.scales import Freedoms
from quantcheck.harness.oracle.verdict import Verdict, norm
from quantcheck.harness.spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.recipes import UNQUANTISED, WHOLE, Cast, Gemm, ScaleRule
from quantcheck.harness.spec.user_recipes import nearest_gemm

FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
# A probe whose rows underflow if they share a scale. Any other scale shows its rows in all probes.
FAR_APART = "far_apart_rows"
_KEPT = 6  # operands of one side, each with all its legal forms
_FORMS = 3  # pairs of the operands' legal forms that are judged, beside the first
_THROUGH_A_SCALE = 3  # roundings of a gradient: times a scale, its reciprocal, and times that
_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 48, 16, 2**16  # of one operand's sample


class Arithmetic(NamedTuple):
    generation: Generation
    output: Format
    tf32: bool = False  # float32 operands are cut to 10 bits


class Estimated(NamedTuple):
    """The places where a straight-through estimator may change a gradient, in a sample's rows."""

    clipped: Tensor  # it may be zero there
    extremes: Tensor  # it may have the scale's gradient added


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """The oracle works inside the model's call, and so inside its autocast and a simulation."""
    with (
        dispatch.without_function_modes(),
        dispatch.unwatched(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def half_a_step(fmt: Format) -> float:
    """The most that one rounding moves a value, relative to it."""
    return 2.0 ** -(fmt.mantissa_bits + 1)


def spread_over(length: int, most: int) -> Tensor:
    """Indices from the first to the last. Their gaps vary, so that no stride hides between them."""
    if length <= most:
        return torch.arange(length)
    jitter = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    index = ((torch.arange(most) + jitter) * (length / most)).long()
    index[0], index[-1] = 0, length - 1
    distinct: Tensor = index.unique()
    return distinct


class Side:
    """An operand with its sum last, and the rows of it that are judged.

    Those include the ones with its extremes, so a scale for the whole tensor is the sample's too.
    """

    error: Tensor | None = None  # a bound for each value of the sample, where it is inexact

    def __init__(
        self, matrix: Tensor, aimed: Tensor | None = None, *, rows: Tensor | None = None
    ) -> None:
        """`aimed` rows come on top of the usual ones. Given `rows` take the place of all."""
        self.matrix = matrix = matrix.detach()
        most = min(max(_MOST_VALUES // matrix.shape[1], _FEWEST_ROWS), _MOST_ROWS)
        extremes = torch.stack([matrix.amax(dim=1).argmax(), matrix.amin(dim=1).argmin()])
        usual = [
            spread_over(len(matrix), most),
            extremes.cpu(),
            *([] if aimed is None else [aimed.cpu()]),
        ]
        self.rows: Tensor = torch.cat(usual).unique() if rows is None else rows
        self._holds_extremes = rows is None
        self._operands: dict[Cast, Operand] = {}

    @functools.cached_property
    def sample(self) -> Tensor:
        return self.matrix[self.rows].cpu().double()

    def operand(self, cast: Cast, other: Cast = UNQUANTISED) -> Operand:
        """`other` is the other operand's cast."""
        found = self._operands.pop(cast) if cast in self._operands else self._operand(cast)
        self._operands[cast] = found
        if len(self._operands) > _KEPT:
            del self._operands[next(iter(self._operands))]
        return found

    def forget(self) -> None:
        self._operands.clear()

    def _operand(self, cast: Cast) -> Operand:
        if cast.rule is ScaleRule.NONE:
            return Operand(self.sample, cast.beside(FORMATS.get(self.matrix.dtype, FLOAT32)))
        if cast.rule is ScaleRule.DELAYED:  # whose scale has been read from the layer
            cast = replace(cast, rule=ScaleRule.STATIC)
        across, along = cast.block
        is_whole = across == along == WHOLE or cast.rule.two_level
        if not cast.hadamard and (
            across <= 1 and self._holds_extremes if is_whole else across == 1
        ):
            return operand_of(self.sample, cast)
        if cast.static_scale and not cast.rule.two_level:
            return operand_of(self.sample, cast)
        if cast.hadamard or cast.zero_point or fills_its_range(cast):
            return _Rows(operand_of(self.matrix.cpu().t(), cast, columnwise=True), self.rows)
        amax = block_max(self.matrix.abs(), cast).cpu().double()
        measured = amax[self.rows // (across or len(self.matrix))], amax.max()
        return operand_of(self.sample, replace(cast, block=(1, along)), measured=measured)


class Decoded(Side):
    """One that is quantised already, and has been rounded again in being decoded."""

    def operand(self, cast: Cast, other: Cast = UNQUANTISED) -> Operand:
        self.error = self.sample.abs() * 2 * half_a_step(FORMATS[self.matrix.dtype])
        return super().operand(UNQUANTISED)


class Probed(Side):
    """A weight, as the layer's outputs show it for inputs that hold `one` among zeros."""

    def __init__(
        self, outputs: Tensor, bias: Tensor | None, one: float | None, dtype: Format
    ) -> None:
        """`outputs` has a row for each output feature. Without `one`, they are the weight."""
        super().__init__(outputs)
        self._bias = torch.zeros(len(outputs), 1) if bias is None else bias[:, None]
        # It was rounded as a weight and as a product, and perhaps once more as a sum.
        self._one, self._rounding = one, 3 * half_a_step(dtype)

    def operand(self, cast: Cast, other: Cast = UNQUANTISED) -> Operand:
        passed = self._passed(other)
        self.error = self.sample.abs() * (self._rounding / passed)
        return Operand((self.sample - self._bias[self.rows]) / passed, UNQUANTISED.beside(FLOAT32))

    def whole(self, other: Cast) -> Tensor:
        return (self.matrix - self._bias.to(self.matrix)) / self._passed(other)

    def run(self, length: int, other: Cast, original: Tensor | None) -> tuple[Rows, Tensor, Tensor]:
        """The rows around the one furthest from the original's, their errors, and the amaxes."""
        whole, start = self.whole(other), 0
        if original is not None:
            sizes = (each.norm(dim=1, dtype=torch.float32) for each in (whole - original, original))
            start = int((next(sizes) / next(sizes)).nan_to_num(0.0, 0.0).argmax())
        run, passed = slice(first := start - start % length, first + length), self._passed(other)
        shown = self.matrix[run].cpu().double()
        values, error = (shown - self._bias[run]) / passed, shown.abs() * (self._rounding / passed)
        rows = values if original is None else original[run].cpu().double()
        return (
            Rows(first, values, rows, norm(error) / 3),
            error,
            whole.abs().amax(dim=0).cpu().double(),
        )

    def _passed(self, cast: Cast) -> float:
        """The input's cast may clip `one`."""
        if self._one is None:
            return 1.0
        row = torch.zeros(1, 16, dtype=torch.float64)
        row[0, 0] = self._one
        return float(next(Side(row).operand(cast).legal()).values[0, 0]) or self._one


class _Rows(Operand):
    """Some rows of an operand whose scales cannot be told from those alone."""

    def __init__(self, whole: Operand, rows: Tensor) -> None:
        super().__init__(whole.unquantised[rows], whole.cast)
        self._whole, self._rows, self.rotated = whole, rows, whole.rotated

    def quantize(self, freedoms: Freedoms) -> Quantization:
        return self._whole.quantize(freedoms).rows(self._rows)


@dataclass(frozen=True)
class _Expectation(GemmExpectation):
    """The usual one, which tries only the likeliest legal forms of the operands."""

    got: Tensor | None = None  # less its bias
    a_error: Tensor | None = None  # bounds, for operands that are not known exactly
    b_error: Tensor | None = None
    shared_error: float = 0.0  # relative to the whole sum, as where a scale was rounded
    more_roundings: int = 0  # of the result
    free: Tensor | None = None  # the places where any result is right

    def _is_near_enough(self, distance: float, limits: Limits) -> bool:
        return True

    def _pairs(self) -> Iterator[tuple[Quantization, Quantization]]:
        yield from self._with_merged_scales(next(self.a.distinct()), next(self.b.distinct()))
        for a, b in self.likeliest:
            yield from self._with_merged_scales(a, b)

    @functools.cached_property
    def likeliest(self) -> list[tuple[Quantization, Quantization]]:
        """Of the pairs after the first."""
        pairs = list(itertools.product(self.a.distinct(), self.b.distinct()))
        distances = [self._distance(*pair) for pair in pairs]
        ranked = sorted(range(len(pairs)), key=distances.__getitem__)[:_FORMS]
        return [pairs[index] for index in ranked if index]

    def _distance(self, a: Quantization, b: Quantization) -> float:
        assert self.got is not None
        product = a.values @ b.values.t()
        return _misfit(self._beside(self.got, product), product)

    def _beside(self, got: Tensor, legal: Tensor) -> Tensor:
        return got if self.free is None else got.where(~self.free, legal)

    def _candidates(self, got: Tensor) -> Iterator[Any]:
        if self.free is None:
            return super()._candidates(got)
        return (
            each._replace(distance=norm(self._beside(got, each.legal) - each.legal))
            for each in super()._candidates(self._beside(got, self.legal()))
        )

    def _verdict(self, got: Tensor, limits: Limits) -> Verdict:
        return super()._verdict(self._beside(got, limits.legal), limits)

    def _with_merged_scales(
        self, a: Quantization, b: Quantization
    ) -> Iterator[tuple[Quantization, Quantization]]:
        """A library with 16-bit scales may multiply the two in that dtype, as quanto does."""
        yield a, b
        if a.cast.block == TENSOR and a.cast.scale_dtype is self.output is not FLOAT32:
            merged = round_nearest(a.decode[0, 0] * b.decode, self.output)
            yield replace(a, decode=torch.ones_like(a.decode)), replace(b, decode=merged)

    def _error(self, a: Quantization, b: Quantization) -> AccumulationError:
        worst, typical = super()._error(a, b)
        rounded = [a.values @ b.values.t()] * self.more_roundings if self.more_roundings else []
        if subtracts_late(a.cast):
            rounded += [each @ b.values.t() for each in a.terms(a.values)]
        if rounded:  # each is off by up to half a step, evenly
            errors = torch.stack(rounded).abs() * half_a_step(self.output)
            worst, typical = worst + errors.sum(dim=0), typical + errors.norm(dim=0) / 3**0.5
        if self.a_error is None and self.b_error is None:
            return AccumulationError(worst, typical)
        first, second = (each.values.abs().nan_to_num(0.0, 0.0) for each in (a, b))
        for x, y in ((self.a_error, second), (first, self.b_error)):
            if x is not None and y is not None:
                worst, typical = worst + x @ y.t(), typical + (x**2 @ (y**2).t() / 6).sqrt()
        shared = (a.values @ b.values.t()).abs() * self.shared_error
        return AccumulationError(worst + shared, typical + shared)


@dataclass(frozen=True, eq=False)
class Product:
    """`result` is what the layer gave for `a @ b.T + bias`, whole or only in `a`'s sample."""

    label: str
    a: Side
    b: Side
    result: Tensor
    bias: Tensor | None  # in float64, on the CPU
    arithmetic: Arithmetic
    estimated: Estimated | None = None

    @functools.cached_property
    def got(self) -> Tensor:
        rows = self.result if self.is_cut else self.result[self.a.rows]
        return rows.detach()[:, self.b.rows].cpu().double()

    @property
    def is_cut(self) -> bool:
        return len(self.result) < len(self.a.matrix)

    @property
    def added(self) -> Tensor | float:
        return 0.0 if self.bias is None else self.bias[self.b.rows]

    def suits(self, pair: Pair) -> bool:
        is_a_power_of_two = pair.a.rule.power_of_two and pair.a.rule is not ScaleRule.NONE
        return self.label != FAR_APART or is_a_power_of_two

    def operands(self, pair: Pair) -> tuple[Operand, Operand]:
        return self.a.operand(pair.a), self.b.operand(pair.b, pair.a)

    def expectation(
        self, pair: Pair, alter: Callable[[Operand, Operand], tuple[Operand, Operand]] | None = None
    ) -> _Expectation:
        generation, output, tf32 = self.arithmetic
        a, b = self.operands(pair)
        a, b = alter(a, b) if alter else (a, b)
        # A weight that was read out has no cast yet, and is most likely one like the input's.
        is_unknown = isinstance(self.b, Probed) and pair.b.rule is ScaleRule.NONE
        gemm = nearest_gemm(pair.a, pair.a if is_unknown else pair.b)
        accumulator = generation.gemms.get(gemm, generation.sixteen_bit).accumulator
        bias = None if self.bias is None else self.bias[self.b.rows]
        exact = a, b, self.got.shape, output, accumulator, bias, gemm is Gemm.ROW
        errors, shared = [self.a.error, self.b.error], half_a_step(output)
        if tf32:
            shared = 2.0**-FLOAT16.mantissa_bits
            cut = (each.unquantised.abs() * 2.0**-FLOAT16.mantissa_bits for each in (a, b))
            errors = [x if e is None else x + e for x, e in zip(cut, errors, strict=True)]
        more = _THROUGH_A_SCALE if self.estimated else 0
        return _Expectation(*exact, self.got - self.added, errors[0], errors[1], shared, more)

    def verdict(self, pair: Pair) -> Verdict:
        if not self.suits(pair):
            return Verdict(0.0, 1.0)
        with unwatched():
            expectation = self.expectation(pair)
            if self.estimated:
                clipped, extremes = (each[:, self.b.rows] for each in self.estimated)
                free = (clipped & (self.got == 0)) | (extremes & self.got.isfinite())
                expectation = replace(expectation, free=free)
            verdict = expectation.judge([self.got])
        return replace(verdict, problem=verdict.problem and f"[{self.label}] {verdict.problem}")

    def misfit(self, pair: Pair) -> float:
        """Of the casts as they are written."""
        with unwatched():
            a, b = self.operands(pair)
            return self.misfit_of(next(a.distinct()).values @ next(b.distinct()).values.t())

    def least_misfit(self, pair: Pair) -> float:
        """Over their legal forms."""
        with unwatched():
            a, b = self.operands(pair)
            first = next(a.distinct()).values
            forms = (each.values for each in b.distinct())
            second = min(forms, key=lambda form: self.misfit_of(first @ form.t()))
            return min(self.misfit_of(each.values @ second.t()) for each in a.distinct())

    def misfit_of(self, product: Tensor) -> float:
        return _misfit(self.got - self.added, product)


def _misfit(got: Tensor, product: Tensor) -> float:
    """A cheap measure, in which each row counts alike."""
    misfit = float(
        ((got - product).norm(dim=1) / (got.norm(dim=1) + product.norm(dim=1))).nanmean()
    )
    return misfit if math.isfinite(misfit) else 1.0
