"""LayerNorm and RMSNorm, forward and backward, as nodes of a chain."""

import itertools

import torch
from torch import Tensor

from harness.oracle.accumulation import SCALING_ERROR
from harness.oracle.chain.graph import Constant, Node, Step
from harness.oracle.chain.stages import Arithmetic, maybe_round
from harness.spec.formats import Format


class Norm:
    """Without a `beta` it is RMSNorm."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        x: Node,
        gamma: Tensor,
        beta: Tensor | None,
        *,
        eps: float,
        zero_centered_gamma: bool,
    ) -> None:
        self._arithmetic, self._x, self._eps = arithmetic, x, eps
        self._centred = beta is not None
        self._gamma: Node = Constant(gamma)
        if zero_centered_gamma:
            self._gamma = arithmetic.fused(Constant(1 + gamma.double()))
        # The mean and rstd that are saved for backward may each be in the activation dtype.
        either = (None, arithmetic.dtype)
        saved_as = list(itertools.product(either if self._centred else (None,), either))
        self._statistics = Step(self._measure, x, options=saved_as)
        self._normalised: Node = Step(_normalise, x, self._statistics, error=_normalising_error)
        if not self._centred:  # Llama's casts back before it applies the weight
            self._normalised = arithmetic.fused(self._normalised)
        shift = Constant(torch.zeros_like(gamma) if beta is None else beta)
        self.output = arithmetic.stored(
            Step(_affine, self._normalised, self._gamma, shift, error=_affine_error)
        )

    def backward(self, grad_output: Node) -> tuple[Node, Node, Node]:
        """The gradients of the input, gamma and beta."""
        arithmetic = self._arithmetic
        weighted = arithmetic.fused(Step(torch.mul, grad_output, self._gamma))
        grad_input = Step(
            self._grad_input, weighted, self._x, self._statistics, error=_grad_input_error
        )
        # Eager LayerNorm on a CPU sums these two in the activation dtype.
        return (
            arithmetic.stored(grad_input),
            arithmetic.column_sum(Step(torch.mul, grad_output, self._normalised), in_dtype=True),
            arithmetic.column_sum(grad_output, in_dtype=True),
        )

    def _measure(self, saved_as: tuple[Format | None, Format | None], x: Tensor) -> Tensor:
        mean = x.mean(dim=1, keepdim=True) * self._centred
        rstd = (((x - mean) ** 2).mean(dim=1, keepdim=True) + self._eps).rsqrt()
        return torch.stack([maybe_round(saved_as[0], mean), maybe_round(saved_as[1], rstd)])

    def _grad_input(self, weighted: Tensor, x: Tensor, statistics: Tensor) -> Tensor:
        normalised = _normalise(x, statistics)
        along = normalised * (weighted * normalised).mean(dim=1, keepdim=True)
        return statistics[1] * (
            weighted - along - weighted.mean(dim=1, keepdim=True) * self._centred
        )


def _normalise(x: Tensor, statistics: Tensor) -> Tensor:
    return (x - statistics[0]) * statistics[1]


def _affine(normalised: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return normalised * gamma + beta


def _normalising_error(normalised: Tensor, x: Tensor, statistics: Tensor) -> Tensor:
    """The mean's error scales with the row's magnitudes, whatever is left after centring."""
    mean_error = x.abs().mean(dim=1, keepdim=True) * (statistics[0] != 0)
    return SCALING_ERROR * (normalised.abs() + mean_error * statistics[1])


def _affine_error(result: Tensor, normalised: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return SCALING_ERROR * (normalised * gamma).abs()


def _grad_input_error(result: Tensor, weighted: Tensor, x: Tensor, statistics: Tensor) -> Tensor:
    # Kernels expand (x - mean), so each part errs before the two cancel.
    size = (x.abs() + statistics[0].abs()) * statistics[1]
    weighted = weighted.abs()
    sums = weighted.mean(dim=1, keepdim=True) + size * (weighted * size).mean(dim=1, keepdim=True)
    return SCALING_ERROR * statistics[1] * (weighted + sums)
