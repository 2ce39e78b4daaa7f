"""LayerNorm and RMSNorm, forward and backward, as nodes of a chain."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain.graph import Constant, Node, Step
from quantcheck.harness.oracle.chain.rounded import maybe_round
from quantcheck.harness.oracle.chain.stages import Arithmetic
from quantcheck.harness.spec.formats import Format


class Norm:
    """Without a `beta` it is RMSNorm. Each column of `x` may stand for several `repeats`."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        x: Node,
        gamma: Tensor,
        beta: Tensor | None,
        *,
        eps: float,
        zero_centered_gamma: bool,
        repeats: Tensor | None = None,
    ) -> None:
        self._arithmetic, self._x = arithmetic, x
        self._formulas = _Formulas(eps, beta is not None, arithmetic.dtype, repeats)
        self._gamma: Node = Constant(gamma)
        if zero_centered_gamma:
            self._gamma = arithmetic.fused(Constant(1 + gamma.double()))
        # The mean and rstd that are saved for backward may each be in the activation dtype.
        either = (None, arithmetic.dtype)
        saved_as = list(itertools.product((None,) if beta is None else either, either))
        self._statistics = Step(self._formulas.statistics, x, options=saved_as)
        # Llama's norm casts back before it applies the weight.
        self._normalised = arithmetic.fused(
            Step(_normalise, x, self._statistics, error=self._formulas.normalising_error)
        )
        result: Node = Step(torch.mul, self._normalised, self._gamma, error=_product_error)
        if beta is not None:
            result = Step(torch.add, arithmetic.fused(result), Constant(beta))
        self.output = arithmetic.stored(result)

    def backward(self, grad_output: Node) -> tuple[Node, Node, Node]:
        """The gradients of the input, gamma and beta."""
        arithmetic, formulas = self._arithmetic, self._formulas
        weighted = arithmetic.fused(Step(torch.mul, grad_output, self._gamma))
        inputs = weighted, self._x, self._statistics
        # Eager LayerNorm on a CPU sums the last two in the activation dtype.
        return (
            arithmetic.stored(Step(formulas.grad_input, *inputs, error=formulas.grad_input_error)),
            arithmetic.column_sum(
                "gamma", Step(torch.mul, grad_output, self._normalised), in_dtype=True
            ),
            arithmetic.column_sum("beta", grad_output, in_dtype=True),
        )


@dataclass(frozen=True, eq=False)
class _Formulas:
    """Apart from `Norm`, so that its nodes and their tensors are in no reference cycle."""

    eps: float
    centred: bool
    dtype: Format
    repeats: Tensor | None

    def statistics(self, saved_as: tuple[Format | None, Format | None], x: Tensor) -> Tensor:
        mean = self._mean(x) * self.centred
        rstd = (self._mean((x - mean) ** 2) + self.eps).rsqrt()
        return torch.stack([maybe_round(saved_as[0], mean), maybe_round(saved_as[1], rstd)])

    def grad_input(self, weighted: Tensor, x: Tensor, statistics: Tensor) -> Tensor:
        through_variance, through_mean = self._corrections(weighted, x, statistics)
        return statistics[1] * (weighted - through_variance - through_mean)

    def grad_input_error(
        self, result: Tensor, weighted: Tensor, x: Tensor, statistics: Tensor
    ) -> Tensor:
        # Where a norm reads x more than once, autograd rounds each part before they cancel.
        parts = sum(part.abs() for part in self._corrections(weighted, x, statistics))
        rounding = 2.0 ** -(self.dtype.mantissa_bits + 1) * parts
        # Kernels expand (x - mean), so its two terms err before they cancel too.
        size, terms = (x.abs() + statistics[0].abs()) * statistics[1], weighted.abs()
        sums = self._mean(terms) + size * self._mean(terms * size)
        return statistics[1] * (rounding + self._sum_error * (terms + sums))

    def normalising_error(self, normalised: Tensor, x: Tensor, statistics: Tensor) -> Tensor:
        """The mean's error scales with the row's magnitudes, whatever is left after centring."""
        mean_error = self._mean(x.abs()) * (statistics[0] != 0)
        return self._sum_error * (normalised.abs() + mean_error * statistics[1])

    def _corrections(
        self, weighted: Tensor, x: Tensor, statistics: Tensor
    ) -> tuple[Tensor, Tensor]:
        normalised = _normalise(x, statistics)
        along = self._mean(weighted * normalised)
        return normalised * along, self._mean(weighted) * self.centred

    def _mean(self, values: Tensor) -> Tensor:
        if self.repeats is None:
            return values.mean(dim=1, keepdim=True)
        return (values * self.repeats).sum(dim=1, keepdim=True) / self.repeats.sum()

    @property
    def _sum_error(self) -> float:
        """A sum's roundings are independent, so they grow with the root of its length."""
        return SCALING_ERROR * (1 if self.repeats is None else math.sqrt(self.repeats.mean()))


def _normalise(x: Tensor, statistics: Tensor) -> Tensor:
    return (x - statistics[0]) * statistics[1]


def _product_error(product: Tensor, *factors: Tensor) -> Tensor:
    return SCALING_ERROR * product.abs()
