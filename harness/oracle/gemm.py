"""The verdict on one GEMM: the search for the nearest legal result."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import (
    SCALING_ERROR,
    AccumulationError,
)
from quantcheck.harness.oracle.limits import Limits
from quantcheck.harness.oracle.operand import Operand, Quantization, alike, product_error
from quantcheck.harness.oracle.rounding import round_nearest, single, spacing
from quantcheck.harness.oracle.scales import rounds_by_block
from quantcheck.harness.oracle.stochastic import judge_draws
from quantcheck.harness.oracle.ties import fit_ties
from quantcheck.harness.oracle.verdict import (
    Result,
    Verdict,
    average,
    fallback_hint,
    mismatch,
    norm,
    shape_problem,
)
from quantcheck.harness.spec.formats import BFLOAT16, FLOAT32, Format
from quantcheck.harness.spec.instructions import Accumulator
from quantcheck.harness.spec.recipes import WHOLE


@dataclass(frozen=True)
class Epilogue:
    """One legal way from the exact product to the output. It never reverses an order."""

    output: Format
    bias: Tensor | None = None
    rounded_early: Format | None = None  # before the bias is added
    unscaled_by: Tensor | None = None  # and once more, before these scales are applied

    def bracket(self, product: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest output for a product that is off by up to `error`."""
        return self(product - error, -SCALING_ERROR), self(product + error, SCALING_ERROR)

    def __call__(self, product: Tensor, scale_error: float = 0.0) -> Tensor:
        if self.rounded_early is not None:
            if self.unscaled_by is not None:
                product = round_nearest(product / self.unscaled_by, self.rounded_early)
                product = product * self.unscaled_by
                product = product + scale_error * product.abs()
            product = round_nearest(product, self.rounded_early)
        return round_nearest(product if self.bias is None else product + self.bias, self.output)


class _Candidate(NamedTuple):
    distance: float
    first: Quantization
    second: Quantization
    product: Tensor
    epilogue: Epilogue
    legal: Tensor
    ties: Tensor | None = None  # how far the product can move as blocks break their ties


@dataclass(frozen=True)
class GemmExpectation:
    """`a @ b.T + bias`, rounded to `output` and viewed as `shape`."""

    a: Operand
    b: Operand
    shape: torch.Size
    output: Format
    accumulator: Accumulator
    bias: Tensor | None = None
    bfloat16_products: bool = False

    def judge(self, draws: Sequence[Result]) -> Verdict:
        matrices = []
        for draw in draws:
            if problem := shape_problem(draw, self.shape):
                return Verdict(None, None, problem)
            assert isinstance(draw, Tensor)
            matrices.append(draw.double().reshape(self._unquantised.shape))
        if self.a.cast.stochastic:
            return self._judge_stochastic(torch.stack(matrices))
        verdict = self._judge_nearest(matrices[0])
        for other in matrices[1:]:
            if not verdict.problem and not torch.equal(other, matrices[0]):
                verdict = self._judge_nearest(other)
        return verdict

    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        if near and not self.a.cast.stochastic:
            got, tried = average(near).reshape(self._unquantised.shape), list[_Candidate]()
            for candidate in self._candidates(got):
                tried = [min([*tried, candidate], key=lambda found: found.distance)]
                if _is_exact(got, candidate.legal):
                    return candidate.legal.reshape(self.shape)
            return tried[0].legal.reshape(self.shape)
        a, b = next(self._pairs())
        return Epilogue(self.output, self.bias)(a.values @ b.values.t()).reshape(self.shape)

    def _judge_nearest(self, got: Tensor) -> Verdict:
        """Any legal result that meets every limit will do, and a failure is told by the nearest.

        The nearest alone is not enough: a norm cannot see which way the small values went.
        """
        nearest, reach = None, math.inf
        passes: list[tuple[float, Verdict]] = []
        for candidate in self._candidates(got):
            if nearest is None or candidate.distance < nearest.distance:
                nearest = candidate
            if candidate.distance > reach or math.isinf(candidate.distance):
                continue
            limits = self._limits(candidate)
            reach = 2 * limits.whole  # they differ little from one candidate to the next
            verdict = self._verdict(got, limits)
            if not verdict.problem:
                if self._is_near_enough(candidate.distance, limits):
                    return verdict
                passes.append((candidate.distance, verdict))
        if passes:
            return min(passes, key=lambda found: found[0])[1]
        assert nearest is not None
        return self._verdict(got, self._limits(nearest))

    def _is_near_enough(self, distance: float, limits: Limits) -> bool:
        """Of a legal result that passes: nothing else can be much nearer."""
        return distance <= limits.accumulator

    def _limits(self, candidate: _Candidate) -> Limits:
        error = self._error(candidate.first, candidate.second)

        def allowing(more: Tensor | float) -> Limits:
            return Limits(
                candidate.legal,
                self.output,
                typical=candidate.epilogue.bracket(candidate.product, error.typical + more),
                worst=candidate.epilogue.bracket(candidate.product, error.worst + more),
            )

        tight = allowing(0.0)
        if candidate.ties is None:
            return tight
        # The fit cannot see the ties of faint blocks, which matter only to their own elements.
        loose = allowing(candidate.ties)
        loose.accumulator, loose.whole = tight.accumulator, tight.whole
        return loose

    def _verdict(self, got: Tensor, limits: Limits) -> Verdict:
        verdict = limits.judge(got, self._unit)
        if verdict.problem:
            hint = fallback_hint(got, limits.legal, self._unquantised)
            return replace(verdict, problem=verdict.problem + hint)
        return verdict

    def _judge_stochastic(self, draws: Tensor) -> Verdict:
        verdicts = []
        for a, b in self._pairs():
            mean = a.values @ b.values.t()
            if (wrong := (draws.isfinite() != mean.isfinite()).any(dim=0)).any():
                verdicts.append(Verdict(None, None, mismatch(wrong, draws[0], mean)))
                continue
            variance, jump = (part.nan_to_num(0.0) for part in a.randomness())
            # Each repeat of a term is rounded on its own, so their variances add.
            mixing = b.values.nan_to_num(0.0) / self.b.repeats**0.5
            error = self._error(a, b)
            deviation = (variance @ (mixing**2).t()).sqrt()
            slack = norm(spacing(mean.abs() + deviation, self.output) + error.typical)
            directions = {}
            if len(draws) == 1:
                uncast = a.values @ self.b.unquantised.t() - mean
                directions["the way to an unquantised second operand"] = uncast
            judge = functools.partial(
                judge_draws,
                draws,
                mean=mean,
                variance=variance,
                jump=jump,
                mixing=mixing,
                slack=slack,
                unit=math.hypot(self._unit, norm(deviation)),
                directions=directions,
            )
            verdict = judge()
            if verdict.problem:
                along = functools.partial(self._ties_along, a, b)
                verdict = judge(offset=norm(self._ties(a, b)), offset_along=along)
            if not verdict.problem:
                return verdict
            verdicts.append(verdict)
        return min(verdicts, key=lambda v: math.inf if v.value is None else v.value)

    def _error(self, a: Quantization, b: Quantization) -> AccumulationError:
        each = self.a.repeats * self.b.repeats
        repeats = each.expand(a.values.shape[1]) if isinstance(each, Tensor) else None
        return product_error(a, b, (a.values, b.values), self.accumulator, repeats)

    def _ties(self, a: Quantization, b: Quantization, held: Format = FLOAT32) -> Tensor:
        """Where an emulation has `held` the operands in that format, it has ties too."""

        def moves(operand: Operand, result: Quantization) -> Tensor:
            codes = operand.ambiguity(result)
            if held is FLOAT32:
                return codes
            high, low = (
                _held(result.values * (1 + e), held) for e in (SCALING_ERROR, -SCALING_ERROR)
            )
            step = spacing(result.values.abs() + codes, held)
            return codes + torch.where((codes > 0) | (high != low), step, 0.0).nan_to_num(0.0)

        moves_a, moves_b = moves(self.a, a), moves(self.b, b)
        size_a, size_b = (q.values.abs().nan_to_num(0.0, 0.0) for q in (a, b))
        return moves_a @ (size_b + moves_b).t() + size_a @ moves_b.t()

    def _ties_along(self, a: Quantization, b: Quantization, direction: Tensor) -> float:
        """The most that ties can add to the product's inner product with `direction`."""
        moves_a, moves_b = self.a.ambiguity(a), self.b.ambiguity(b)
        first, second = (q.values.nan_to_num(0.0, 0.0, 0.0) for q in (a, b))
        by_a = moves_a * ((direction @ second).abs() + direction.abs() @ moves_b)
        return float(by_a.sum() + (moves_b * (direction.t() @ first).abs()).sum())

    def _pairs(self) -> Iterator[tuple[Quantization, Quantization]]:
        return ((a, b) for a in self.a.distinct() for b in self.b.distinct())

    def _candidates(self, got: Tensor) -> Iterator[_Candidate]:
        """For each legal pair of operands, its product under each epilogue, nearest first."""
        finite = got.isfinite()

        def candidates(a: Quantization, b: Quantization, product: Tensor) -> list[_Candidate]:
            found = []
            for epilogue in self._epilogues(a, b):
                legal = epilogue(product)
                distance = norm(got - legal) if torch.equal(legal.isfinite(), finite) else math.inf
                found.append(_Candidate(distance, a, b, product, epilogue, legal))
            return sorted(found, key=lambda candidate: candidate.distance)

        for forms in (lambda values: [values], self._dequantised_to_output):
            for a, b in self._pairs():
                for first, second in itertools.product(forms(a.values), forms(b.values)):
                    yield from candidates(a, b, first @ second.t())
        if rounds_by_block(self.a.cast) or rounds_by_block(self.b.cast):
            wanted = got if self.bias is None else got - self.bias
            for held, (a, b) in itertools.product((FLOAT32, self.output), list(self._pairs())):
                ties = self._ties(a, b, held)
                for of_a, of_b in itertools.product(
                    _as_read(_held_forms(self.a.with_other_ties(a), held), held),
                    _as_read(_held_forms(self.b.with_other_ties(b), held), held),
                ):
                    first, second = fit_ties(wanted, of_a, of_b, (self.a.block[1], self.b.block[1]))
                    product = first @ second.t()
                    yield from (c._replace(ties=ties) for c in candidates(a, b, product))

    def _dequantised_to_output(self, values: Tensor) -> list[Tensor]:
        """As an emulation may hold an operand. The scale's last bits decide the ties."""
        forms = [round_nearest(single(values), self.output)]
        if self.output is not FLOAT32:
            for error in (SCALING_ERROR, -SCALING_ERROR):
                form = round_nearest(values * (1 + error), self.output)
                if not any(torch.equal(form.nan_to_num(), known.nan_to_num()) for known in forms):
                    forms.append(form)
        return [form for each in _as_read(forms, self.output) for form in each]

    def _epilogues(self, a: Quantization, b: Quantization) -> Iterator[Epilogue]:
        biases = [self.bias]
        if self.bias is not None and self.output is FLOAT32:
            biases.append(round_nearest(self.bias, BFLOAT16))  # as TransformerEngine does
        early = [self.output]
        if self.bfloat16_products and self.output is not BFLOAT16:
            early.append(BFLOAT16)
        for bias in biases:
            yield Epilogue(self.output, bias)
        for bias, fmt in itertools.product(biases, early):
            if bias is not None or fmt is not self.output:
                yield Epilogue(self.output, bias, fmt)
            if bias is not None and fmt is not self.output:
                yield Epilogue(fmt, bias)
            if a.cast.block[1] == b.cast.block[1] == WHOLE:
                yield Epilogue(self.output, bias, fmt, a.decode[:, :1] * b.decode[:, :1].t())
                if a.cast.format.is_integer:  # torchao rounds between the two scales
                    yield Epilogue(self.output, bias, fmt, b.decode[:, :1].t())

    @functools.cached_property
    def _unquantised(self) -> Tensor:
        product = self.a.unquantised @ self.b.unquantised.t()
        return product if self.bias is None else product + self.bias

    @functools.cached_property
    def _unit(self) -> float:
        """The recipe's own noise, and never less than the rounding of the output."""
        a, b = next(self._pairs())
        oracle = a.values @ b.values.t() + (0.0 if self.bias is None else self.bias)
        rounding = norm(spacing(oracle.nan_to_num(0.0, 0.0, 0.0), self.output)) / math.sqrt(12)
        return max(norm(oracle - self._unquantised), rounding)


def _held(values: Tensor, fmt: Format) -> Tensor:
    return values if fmt is FLOAT32 else round_nearest(single(values), fmt)


def _held_forms(forms: Sequence[Tensor], fmt: Format) -> list[Tensor]:
    distinct: list[Tensor] = []
    for form in (_held(values, fmt) for values in forms):
        if not any(alike(form, known) for known in distinct):
            distinct.append(form)
    return distinct


def _as_read(forms: list[Tensor], fmt: Format) -> Iterator[list[Tensor]]:
    """A CPU's bfloat16 instructions take subnormals for zero."""
    yield forms
    least = 2.0**BFLOAT16.min_exponent
    if fmt is BFLOAT16 and ((forms[0] != 0) & (forms[0].abs() < least)).any():
        yield [form.masked_fill(form.abs() < least, 0.0) for form in forms]


def _is_exact(got: Tensor, legal: Tensor) -> bool:
    """But for the few elements that a float32 sum rounds the other way."""
    return bool((got != legal).double().mean() < 0.01)
