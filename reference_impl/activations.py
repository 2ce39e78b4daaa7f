"""The MLP's activations and their derivatives. Each computes in float32 and rounds once."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.reference_impl.values import Value

# GELU's tanh form, u * (1 + tanh(z)) / 2, is u * sigmoid(2z), which does not cancel for u < 0.
GELU_SCALE, GELU_CUBIC = 2 * 0.7978845608028654, 0.044715
QUICK_GELU_SLOPE = 1.702


class _Curve(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def _sigmoid_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (-z).sigmoid()


def _swish(alpha: float) -> _Curve:
    return _Curve(
        lambda u: u * (alpha * u).sigmoid(),
        lambda u: (alpha * u).sigmoid() + alpha * u * _sigmoid_slope(alpha * u),
    )


def _gelu_logit(u: Tensor) -> Tensor:
    return GELU_SCALE * u * (1 + GELU_CUBIC * u * u)


def _gelu_slope(u: Tensor) -> Tensor:
    z = _gelu_logit(u)
    return z.sigmoid() + u * _sigmoid_slope(z) * GELU_SCALE * (1 + 3 * GELU_CUBIC * u * u)


_PLAIN = MappingProxyType(
    {
        "gelu": _Curve(lambda u: u * _gelu_logit(u).sigmoid(), _gelu_slope),
        "qgelu": _swish(QUICK_GELU_SLOPE),
        "relu": _Curve(torch.relu, lambda u: (u > 0).float()),
        "srelu": _Curve(lambda u: u.relu().square(), lambda u: 2 * u.relu()),
        "silu": _swish(1.0),
    }
)
_CURVES = _PLAIN | {"sigmoid": _Curve(torch.sigmoid, _sigmoid_slope)}
GATES = MappingProxyType(
    {
        "geglu": "gelu",
        "qgeglu": "qgelu",
        "reglu": "relu",
        "sreglu": "srelu",
        "swiglu": "silu",
        "glu": "sigmoid",
    }
)
ACTIVATIONS = (*_PLAIN, *GATES, "clamped_swiglu")


@dataclass(frozen=True)
class ActivationFunction(Value):
    """A gated one splits the columns into halves u and v, and gives f(u) * v."""

    name: str
    # For clamped_swiglu only.
    limit: float = 7.0
    alpha: float = QUICK_GELU_SLOPE
    glu_linear_offset: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.name!r}"
            )
        super().__post_init__()

    @property
    def gated(self) -> bool:
        return self.name not in _PLAIN

    def forward(self, inp: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.gated:
            return _PLAIN[self.name].value(inp.float()).to(dtype)
        (left, right), (u, v) = self._factors(), inp.float().chunk(2, dim=1)
        return (left.value(u) * right.value(v)).to(dtype)

    def backward(self, inp: Tensor, grad_output: Tensor) -> Tensor:
        gradient = grad_output.float()
        if not self.gated:
            return (gradient * _PLAIN[self.name].slope(inp.float())).to(grad_output.dtype)
        (left, right), (u, v) = self._factors(), inp.float().chunk(2, dim=1)
        halves = left.slope(u) * right.value(v), left.value(u) * right.slope(v)
        return torch.cat([gradient * half for half in halves], dim=1).to(grad_output.dtype)

    def _factors(self) -> tuple[_Curve, _Curve]:
        if self.name in GATES:
            return _CURVES[GATES[self.name]], _Curve(lambda v: v, torch.ones_like)
        swish, limit = _swish(self.alpha), self.limit
        # The gradient passes at exactly the limit.
        return (
            _Curve(
                lambda u: swish.value(u.clamp(max=limit)),
                lambda u: swish.slope(u.clamp(max=limit)) * (u <= limit),
            ),
            _Curve(
                lambda v: v.clamp(-limit, limit) + self.glu_linear_offset,
                lambda v: (v.abs() <= limit).float(),
            ),
        )
