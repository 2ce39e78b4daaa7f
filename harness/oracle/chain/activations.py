"""The activations, forward and backward, as nodes of a chain."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain import spellings
from quantcheck.harness.oracle.chain.graph import Node, Option, Reading, Step
from quantcheck.harness.oracle.chain.operators import Curve, Tape, Value
from quantcheck.harness.oracle.chain.programs import Program, Style
from quantcheck.harness.oracle.chain.rounded import maybe_round
from quantcheck.harness.oracle.chain.spellings import (
    GELU_CUBIC,
    GELU_SLOPE,
    Compiled,
    Factors,
    Spelling,
)
from quantcheck.harness.oracle.chain.stages import Arithmetic
from quantcheck.harness.spec.formats import FLOAT32, Format

_CLAMP_LIMIT, _QUICK_GELU_SLOPE = 7.0, 1.702
# Of an activation that is written out: by autograd on a CPU, on a GPU, or by one kernel.
_DERIVATIONS = ("autograd", "stepwise", "fused")
# Where a kink's comparison meets a NaN, the gradient may be blocked or passed on. And it may be
# blocked by a selection, which drops a NaN that a product with zero keeps.
_AtNan = Literal["computed", "blocked", "passed"]
_AT_KINKS: tuple[tuple[_AtNan, bool], ...] = tuple(
    itertools.product(("computed", "blocked", "passed"), (False, True))
)
_MOST_STORED = 3  # of its inner values that one use of an activation loads
# Libraries write constants such as √(2/π) with six digits or more.
_SAME_FUNCTION = 1e-5 / SCALING_ERROR


class Own(NamedTuple):
    """A subject's own spelling: of the result, and then of each half's gradient."""

    programs: tuple[Program | None, ...] = ()
    fusible: bool = False  # Inductor has compiled it
    stored: frozenset[int] = frozenset()  # by Inductor, which fuses the rest. Or else it is eager

    @property
    def storable(self) -> list[int]:
        programs = filter(None, self.programs if self.fusible else ())
        return sorted({at for each in programs for at in each.inner_roundings})

    def value(
        self, part: int, stepwise: bool, exact: Tensor, error: Tensor, *inputs: Tensor
    ) -> Tensor:
        """Only for the elements at which it is the activation, so that it excuses no fault."""
        if (program := self.programs[part]) is None:
            return exact
        style: Style = "compiled" if self.stored else "stepwise" if stepwise else "eager"
        rounded = program(style, *inputs, stored=self.stored)
        same = (program("exact", *inputs) - exact).abs() <= _SAME_FUNCTION * (error + _error(exact))
        return torch.where(same & rounded.isfinite(), rounded, exact)


def _error(values: Tensor) -> Tensor:
    return SCALING_ERROR * values.abs()


def _gelu(u: Tensor) -> tuple[Tensor, Tensor]:
    # 0.5 * (1 + tanh(z)) is the logistic function of 2z.
    slope = 2 * GELU_SLOPE
    gate = torch.sigmoid(slope * u * (1 + GELU_CUBIC * u**2))
    return u * gate, gate * (1 + u * (1 - gate) * slope * (1 + 3 * GELU_CUBIC * u**2))


def _swish(slope: float) -> Curve:
    def curve(u: Tensor) -> tuple[Tensor, Tensor]:
        gate = torch.sigmoid(slope * u)
        return u * gate, gate * (1 + slope * u * (1 - gate))

    return curve


def _relu(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.clamp(min=0), (u > 0).double()


def _squared_relu(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.clamp(min=0) ** 2, 2 * u.clamp(min=0)


def _sigmoid(u: Tensor, slope: float = 1.0) -> tuple[Tensor, Tensor]:
    gate = torch.sigmoid(slope * u)
    return gate, slope * gate * (1 - gate)


def _identity(v: Tensor) -> tuple[Tensor, Tensor]:
    return v, torch.ones_like(v)


def _clamped(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.clamp(max=_CLAMP_LIMIT), (u <= _CLAMP_LIMIT).double()


def _clamped_plus_one(v: Tensor) -> tuple[Tensor, Tensor]:
    return v.clamp(-_CLAMP_LIMIT, _CLAMP_LIMIT) + 1, (v.abs() <= _CLAMP_LIMIT).double()


@dataclass(frozen=True)
class Activation:
    """`curve(u)` or, where there is a `gate`, `curve(u) * gate(v)` on the halves [u | v].

    `wholes` and `factors` are the curve in elementary operators. `clamp` comes before it.
    """

    curve: Curve
    wholes: tuple[Callable[[Value], Value], ...] = ()
    factors: tuple[Factors, ...] = ()
    gate: Curve | None = None
    clamp: Curve | None = None
    kinked: bool = False
    own: Own = Own()  # noqa: RUF009  (a tuple)

    @property
    def parts(self) -> int:
        return 1 if self.gate is None else 2

    def forward(self, arithmetic: Arithmetic, pre: Node) -> tuple[Node, Node, Node]:
        """The result, the same as the backward pass sees it, and the factors that `backward` takes.

        A compiler may store one factor of a written-out form, and make the result again from that.
        """
        factors = Step(self._factors, pre)

        def result(exception: str = "") -> Node:
            step = _Activating(
                functools.partial(self._apply, arithmetic.dtype),
                factors,
                self._spelling(arithmetic, exception),
                options=self._inner_roundings(arithmetic),
                error=_apply_error,
            )
            return arithmetic.stored(step)

        return result(), result("the saved result"), factors

    def backward(self, arithmetic: Arithmetic, grad_output: Node, factors: Node) -> Node:
        grad = _Activating(
            functools.partial(self._differentiate, arithmetic.dtype),
            grad_output,
            factors,
            Option("NaN at a kink", "edge", _AT_KINKS if self.kinked else _AT_KINKS[:1]),
            Option("activation's gradient", "usual", _DERIVATIONS),
            self._spelling(arithmetic, "the gradient"),
            options=list(itertools.product(self._inner_roundings(arithmetic), repeat=2)),
            error=_gradient_error,
        )
        return arithmetic.stored(grad)

    @functools.cached_property
    def spellings(self) -> tuple[Spelling, ...]:
        curve = self.curve
        one = [lambda u: u.through(curve)] if self.clamp else []  # beside a gate that rounds
        return tuple(spellings.spell([*self.wholes, *one], self.factors, gated=self.parts > 1))

    def written_out(self, spelling: Spelling, u: Value, *v: Value) -> Value:
        gate = [half.through(self.gate) for half in v if self.gate]
        return spelling(u.through(self.clamp) if self.clamp else u, *gate)

    def evaluate(
        self, dtype: Format, spelling: Spelling | Own | None, halves: Sequence[Tensor], grad: Tensor
    ) -> Tensor:
        """Stacked: the result, and then each half's gradient. All that is given is flat."""
        factors, inner = self._factors(torch.stack(list(halves), dim=1)), (None, None)
        result = self._apply(dtype, 0, None, factors, spelling)
        given = grad[:, None], factors, _AT_KINKS[0], _DERIVATIONS[0], spelling
        return torch.cat([result, self._differentiate(dtype, 0, inner, *given)], dim=1).t()

    def _spelling(self, arithmetic: Arithmetic, exception: str = "") -> Node:
        """None is one operator. In float32 the others lie within its error."""
        own = [self.own] * any(self.own.programs)
        others = () if arithmetic.dtype is FLOAT32 else (*own, *self.spellings)
        inner = None, *self.own.storable
        stored = (
            Option(f"activation's stored value {n}", "stored", inner, exception)
            for n in range(_MOST_STORED)
        )
        chosen = Option("activation's operators", "rare", (None, *others), exception)
        return Step(self._storing, chosen, *stored)

    def _storing(self, chosen: Spelling | Own | None, *at: int | None) -> Spelling | Own | None:
        stored = frozenset(position for position in at if position is not None)
        return self.own._replace(stored=stored) if stored else chosen

    def _inner_roundings(self, arithmetic: Arithmetic) -> tuple[Format | None, ...]:
        """A gated form may be two operators, with a rounding between them."""
        return (None,) if self.gate is None else (None, arithmetic.dtype)

    def _factors(self, pre: Tensor) -> Tensor:
        """Stacked: u, the curve and its slope, then the gate, its slope and v."""
        u, *v = pre.chunk(self.parts, dim=1)
        clamped, passes = self.clamp(u) if self.clamp else (u, 1.0)
        curve, slope = self.curve(clamped)
        gate = () if self.gate is None else self.gate(v[0])
        return torch.stack([u, curve, slope * passes, *gate, *v])

    def _apply(
        self,
        dtype: Format,
        sign: int,
        inner: Format | None,
        factors: Tensor,
        spelling: Spelling | Own | None,
    ) -> Tensor:
        u, curve, _, *gate = factors.unbind()
        if isinstance(spelling, Own):
            exact = self._apply(dtype, sign, None, factors, None)
            return spelling.value(0, False, exact, _apply_error(exact, factors), u, *gate[2:])
        if spelling:
            tape = Tape(dtype, sign * SCALING_ERROR, compiled=isinstance(spelling, Compiled))
            return self.written_out(spelling, *map(tape.given, (u, *gate[2:]))).exact
        return maybe_round(inner, curve) * gate[0] if gate else curve

    def _differentiate(
        self,
        dtype: Format,
        sign: int,
        inner: tuple[Format | None, ...],
        grad: Tensor,
        factors: Tensor,
        at_kinks: tuple[_AtNan, bool],
        derivation: str,
        spelling: Spelling | Own | None,
    ) -> Tensor:
        u, curve, slope, *gate = factors.unbind()
        spelling, stepwise = None if derivation == "fused" else spelling, derivation == "stepwise"
        if isinstance(spelling, Own):
            exact = [grad * gate[0] * slope, grad * curve * gate[1]] if gate else [grad * slope]
            errors = _gradient_error(grad, grad, factors).chunk(self.parts, dim=1)
            grads = [
                spelling.value(part, stepwise, *pair, u, *gate[2:], grad)
                for part, pair in enumerate(zip(exact, errors, strict=True), 1)
            ]
        elif spelling:
            tape = Tape(dtype, sign * SCALING_ERROR, stepwise, isinstance(spelling, Compiled))
            halves = [tape.value(half) for half in (u, *gate[2:])]
            grads = tape.gradients(self.written_out(spelling, *halves), grad, *halves)
        elif gate:
            grad_u = maybe_round(inner[0], grad * gate[0]) * slope
            grads = [grad_u, grad * maybe_round(inner[1], curve) * gate[1]]
        else:
            grads = [grad * slope]
        at_nan, selects = at_kinks
        if selects:
            slopes = slope, *gate[1:2]
            grads = [torch.where(s == 0, 0.0, g) for s, g in zip(slopes, grads, strict=True)]
        if at_nan != "computed":
            grads = [torch.where(u.isnan(), grad * (at_nan == "passed"), g) for g in grads]
        return torch.cat(grads, dim=1)


class _Activating(Step):
    """Its function takes the sign of the error first, and a spelling last."""

    def _affected_by(self, reading: Reading) -> Hashable:
        return reading.sign

    def _compute(self, reading: Reading, option: tuple[Any, ...], values: list[Any]) -> Any:
        result = self._function(reading.sign, *option, *values)
        if not reading.sign:
            return result
        assert self._error is not None
        error = self._error(result, *(value for value in values if isinstance(value, Tensor)))
        return result + reading.sign * error.nan_to_num(0.0).copysign(result)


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


def _swishing(slope: float) -> Activation:
    factors = spellings.swish_factors(slope, functools.partial(_sigmoid, slope=slope))
    return Activation(_swish(slope), spellings.swish_wholes(slope, _swish(1.0)), factors)


_PLAIN = {
    "gelu": Activation(_gelu, factors=spellings.GELU),
    "qgelu": _swishing(_QUICK_GELU_SLOPE),
    "relu": Activation(_relu, kinked=True),
    "srelu": Activation(_squared_relu, factors=(lambda u: (u.through(_relu),) * 2,), kinked=True),
    "silu": _swishing(1.0),
}
ACTIVATIONS = MappingProxyType(
    {
        "gelu": _PLAIN["gelu"],
        "geglu": replace(_PLAIN["gelu"], gate=_identity),
        "qgelu": _PLAIN["qgelu"],
        "qgeglu": replace(_PLAIN["qgelu"], gate=_identity),
        "relu": _PLAIN["relu"],
        "reglu": replace(_PLAIN["relu"], gate=_identity),
        "srelu": _PLAIN["srelu"],
        "sreglu": replace(_PLAIN["srelu"], gate=_identity),
        "silu": _PLAIN["silu"],
        "swiglu": replace(_PLAIN["silu"], gate=_identity),
        "glu": Activation(_sigmoid, spellings.SIGMOID, gate=_identity),
        "clamped_swiglu": replace(
            _PLAIN["qgelu"], gate=_clamped_plus_one, clamp=_clamped, kinked=True
        ),
    }
)
