"""Running a declared op's maths, which gives its oracle."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Setting
from quantcheck.harness.ops.chain_builder import ChainBuilder
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS, Activation, Own
from quantcheck.harness.oracle.chain.graph import Constant, Node, Reading, Step
from quantcheck.harness.oracle.chain.recording import Recording
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.user_ops import CASTS

MOST_FORMS = 256  # the search tries each combination of the roundings that meet in one value
_ROLES = ("input", "weight")


class MarkedMaths:
    """One run. It is itself the `Casts` that the maths is given."""

    def __init__(self, setting: Setting, spelling: Own) -> None:
        self.builder = ChainBuilder(setting, {})
        self._arithmetic, self._spelling = self.builder.arithmetic, spelling
        self._recording, self._exactly = Recording(), Reading(unquantised=True)
        self.activations: list[Activation] = []
        self.operands: list[tuple[str, Tensor]] = []  # all that is quantised, with its role
        self.marked: list[Tensor] = []  # all that may be held in the activations' dtype
        self._roles: dict[int, str] = {}  # of what `quantize` has returned, by its id

    def run(
        self,
        maths: Callable[..., Any],
        tensors: Mapping[str, Tensor | None],
        options: Mapping[str, Any],
    ) -> list[Tensor]:
        named = {
            name: None if each is None else self._named(Constant(each))
            for name, each in tensors.items()
        }
        known, taken = {**options, **named, CASTS: self}, inspect.signature(maths).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in taken.values())
        with self._recording:
            returned = maths(**{n: value for n, value in known.items() if takes_all or n in taken})
        several = isinstance(returned, tuple | list)
        results = [each for each in (returned if several else [returned]) if each is not None]
        self.marked += map(_checked, results)
        return results

    @property
    def values(self) -> list[Tensor]:
        """Every tensor on the way, with nothing rounded."""
        return self._recording.values

    def role_of(self, result: Tensor) -> str | None:
        """If it comes straight from `quantize`."""
        return self._roles.get(id(result))

    def stored(self, values: Tensor) -> Node:
        node = self._recording.node(_checked(values))
        return _bounded(node if self._recording.is_named(values) else self._arithmetic.stored(node))

    def may_round(self, values: Tensor) -> Tensor:
        with self._marking(values):
            return self._named(self.stored(values))

    def quantize(self, values: Tensor, role: str = "input") -> Tensor:
        if role not in _ROLES:
            raise unknown("role", role, _ROLES)
        with self._marking(values):
            held = self.builder.round_trip(self._next(role, values), self.matrix(values), role)
            result = self._named(_shaped(held, values.shape[:-1]))
            self._roles[id(result)] = role
            return result

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        with self._marking(x, weight):
            if weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
                shapes = f"{[*x.shape]} and {[*weight.shape]}"
                raise UsageError(f"casts.linear takes [..., K] and [N, K], not {shapes}")
            names, copies = [], []
            for role, values in zip(_ROLES, (x, weight), strict=True):
                names.append(self._next(role, values))
                copies.append(self.builder.copy(names[-1], role, self.matrix(values)))
            product = self._arithmetic.gemm(" by ".join(names), *copies)
            return self._named(_shaped(product, x.shape[:-1]))

    def activation(self, name: str, values: Tensor) -> Tensor:
        if name not in ACTIVATIONS:
            raise unknown("activation", name, ACTIVATIONS)
        with self._marking(values):
            self.activations.append(activation := ACTIVATIONS[name])
            if activation == self.activations[0]:
                activation = replace(activation, own=self._spelling)
            result = activation.forward(self._arithmetic, self.matrix(values))[0]
            return self._named(_shaped(result, values.shape[:-1]))

    @contextlib.contextmanager
    def _marking(self, *given: Tensor) -> Iterator[None]:
        self._recording.is_paused = True
        try:
            self.marked += map(_checked, given)
            yield
        finally:
            self._recording.is_paused = False

    def _named(self, node: Node) -> Tensor:
        return self._recording.name(node, node.at(self._exactly))

    def matrix(self, values: Tensor) -> Node:
        return Step(lambda each: each.reshape(-1, each.shape[-1]), self.stored(values))

    def _next(self, role: str, values: Tensor) -> str:
        """The name of one more operand in that role."""
        self.operands.append((role, values))
        count = sum(each == role for each, _ in self.operands)
        return role if count == 1 else f"{role}{count}"


def _checked(values: object) -> Tensor:
    if not isinstance(values, Tensor) or not values.dim():
        raise UsageError(f"expected a tensor with at least one axis, saw {values!r}")
    return values


def _bounded(node: Node) -> Node:
    if node.forms > MOST_FORMS:
        raise UsageError(
            f"its marks give one value {node.forms} legal forms, and the limit is {MOST_FORMS}"
        )
    return node


def _shaped(matrix: Node, leading: torch.Size) -> Node:
    return Step(lambda each: each.reshape(*leading, -1), matrix)
