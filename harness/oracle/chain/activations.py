"""The activations, forward and backward, as nodes of a chain."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from harness.oracle.accumulation import SCALING_ERROR
from harness.oracle.chain.graph import Node, Step
from harness.oracle.chain.stages import Arithmetic, maybe_round
from harness.spec.formats import Format

# Gives a value and its derivative.
_Curve = Callable[[Tensor], tuple[Tensor, Tensor]]

_CLAMP_LIMIT, _QUICK_GELU_SLOPE = 7.0, 1.702


def _gelu(u: Tensor) -> tuple[Tensor, Tensor]:
    # 0.5 * (1 + tanh(z)) is the logistic function of 2z.
    slope = 2 * math.sqrt(2 / math.pi)
    gate = torch.sigmoid(slope * u * (1 + 0.044715 * u**2))
    return u * gate, gate * (1 + u * (1 - gate) * slope * (1 + 3 * 0.044715 * u**2))


def _swish(slope: float) -> _Curve:
    def curve(u: Tensor) -> tuple[Tensor, Tensor]:
        gate = torch.sigmoid(slope * u)
        return u * gate, gate * (1 + slope * u * (1 - gate))

    return curve


def _relu(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.clamp(min=0), (u > 0).double()


def _squared_relu(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.clamp(min=0) ** 2, 2 * u.clamp(min=0)


def _sigmoid(u: Tensor) -> tuple[Tensor, Tensor]:
    gate = torch.sigmoid(u)
    return gate, gate * (1 - gate)


def _identity(v: Tensor) -> tuple[Tensor, Tensor]:
    return v, torch.ones_like(v)


def _clamped_swish(u: Tensor) -> tuple[Tensor, Tensor]:
    value, slope = _swish(_QUICK_GELU_SLOPE)(u.clamp(max=_CLAMP_LIMIT))
    return value, slope * (u <= _CLAMP_LIMIT)


def _clamped_plus_one(v: Tensor) -> tuple[Tensor, Tensor]:
    return v.clamp(-_CLAMP_LIMIT, _CLAMP_LIMIT) + 1, (v.abs() <= _CLAMP_LIMIT).double()


@dataclass(frozen=True)
class Activation:
    """`curve(u)` or, where there is a `gate`, `curve(u) * gate(v)` on the halves [u | v]."""

    curve: _Curve
    gate: _Curve | None = None

    @property
    def parts(self) -> int:
        return 1 if self.gate is None else 2

    def forward(self, arithmetic: Arithmetic, pre: Node) -> tuple[Node, Node]:
        """The result, and the factors of it that `backward` takes."""
        factors = Step(self._factors, pre)
        options = self._inner_roundings(arithmetic)
        result = Step(_apply, factors, options=options, error=_apply_error)
        return arithmetic.stored(result), factors

    def backward(self, arithmetic: Arithmetic, grad_output: Node, factors: Node) -> Node:
        options = list(itertools.product(self._inner_roundings(arithmetic), repeat=2))
        grad = Step(_differentiate, grad_output, factors, options=options, error=_gradient_error)
        return arithmetic.stored(grad)

    def _inner_roundings(self, arithmetic: Arithmetic) -> tuple[Format | None, ...]:
        """A gated form may be two operators, with a rounding between them."""
        return (None,) if self.gate is None else (None, arithmetic.dtype)

    def _factors(self, pre: Tensor) -> Tensor:
        """Stacked: u, the curve and its slope, then the gate and its slope."""
        halves = pre.chunk(self.parts, dim=1)
        gate = () if self.gate is None else self.gate(halves[1])
        return torch.stack([halves[0], *self.curve(halves[0]), *gate])


def _apply(inner: Format | None, factors: Tensor) -> Tensor:
    _, curve, _, *gate = factors.unbind()
    return maybe_round(inner, curve) * gate[0] if gate else curve


def _differentiate(inner: tuple[Format | None, ...], grad: Tensor, factors: Tensor) -> Tensor:
    _, curve, slope, *gate = factors.unbind()
    if not gate:
        return grad * slope
    grad_u = maybe_round(inner[0], grad * gate[0]) * slope
    return torch.cat([grad_u, grad * maybe_round(inner[1], curve) * gate[1]], dim=1)


def _apply_error(result: Tensor, factors: Tensor) -> Tensor:
    """1 + tanh cancels in float32, which leaves an error in proportion to u."""
    u, curve, _, *gate = factors.abs().unbind()
    return SCALING_ERROR * (u * (curve > 0) + curve) * (gate[0] if gate else 1)


def _gradient_error(result: Tensor, grad: Tensor, factors: Tensor) -> Tensor:
    u, curve, slope, *gate = factors.abs().unbind()
    of_slope = SCALING_ERROR * grad.abs() * (1 + u) * (slope > 0)
    if not gate:
        return of_slope
    of_curve = SCALING_ERROR * grad.abs() * (u * (curve > 0) + curve)
    return torch.cat([of_slope * gate[0], of_curve * gate[1]], dim=1)


ACTIVATIONS = MappingProxyType(
    {
        "gelu": Activation(_gelu),
        "geglu": Activation(_gelu, _identity),
        "qgelu": Activation(_swish(_QUICK_GELU_SLOPE)),
        "qgeglu": Activation(_swish(_QUICK_GELU_SLOPE), _identity),
        "relu": Activation(_relu),
        "reglu": Activation(_relu, _identity),
        "srelu": Activation(_squared_relu),
        "sreglu": Activation(_squared_relu, _identity),
        "silu": Activation(_swish(1.0)),
        "swiglu": Activation(_swish(1.0), _identity),
        "glu": Activation(_sigmoid, _identity),
        "clamped_swiglu": Activation(_clamped_swish, _clamped_plus_one),
    }
)
