"""The oracle for linear layers whose inputs or output gradients are themselves computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from quantcheck.harness.ops.base import History, Setting
from quantcheck.harness.oracle.chain.graph import Constant, Node, Use
from quantcheck.harness.oracle.chain.search import Chain
from quantcheck.harness.oracle.chain.stages import Arithmetic
from quantcheck.harness.oracle.operand import copy_name
from quantcheck.harness.oracle.scales import rounds_by_block
from quantcheck.harness.oracle.verdict import Expectation
from quantcheck.harness.spec.recipes import Cast


class ChainBuilder:
    def __init__(self, setting: Setting, history: History) -> None:
        recipe, dtype = setting.recipe, setting.variant.dtype
        self.arithmetic = Arithmetic(
            dtype, setting.accumulator, recipe.bfloat16_products, setting.suppose
        )
        self._casts, self._history = recipe.casts, history
        by_block = any(map(rounds_by_block, recipe.casts.values()))
        self._chain = Chain(dtype, rounds_by_block=by_block, noisy=setting.accumulator.step > 1)
        self._operands: dict[str, Node] = {}

    def linear(
        self, prefix: str, x: Node, weight: Tensor, bias: Tensor | None, saved: Node | None = None
    ) -> "ChainedLinear":
        """`saved` is the input as the backward pass sees it, where that may differ."""
        return ChainedLinear(self, prefix, x, saved or x, Constant(weight), bias)

    def copy(self, name: str, role: str, source: Node, *, columnwise: bool = False) -> Node:
        """`name` is the operand's in delayed scaling's history."""
        self._operands[name] = source
        earlier = self._history.get(name, (0.0,))
        label = copy_name(name, columnwise=columnwise)
        return self.arithmetic.copy(
            label, source, self._casts[role], earlier, columnwise=columnwise
        )

    def round_trip(self, name: str, source: Node, role: str = "input") -> Node:
        """Quantised, and dequantised again."""
        return Use(f"{name} held", self.arithmetic.dequantised(self.copy(name, role, source)))

    def expect(
        self,
        nodes: Mapping[str, tuple[Node, torch.Size]],
        casts: Mapping[str, Cast | None] = MappingProxyType({}),
    ) -> dict[str, Expectation]:
        """A result with a cast may come as its codes and scales."""
        return {
            name: self._chain.expect(name, *node, casts.get(name)) for name, node in nodes.items()
        }

    def amaxes(self) -> History:
        return {name: self._chain.amaxes(node) for name, node in self._operands.items()}


@dataclass(frozen=True)
class ChainedLinear:
    builder: ChainBuilder
    prefix: str
    x: Node
    saved: Node
    weight: Node
    bias: Tensor | None

    def output(self) -> Node:
        a, b = self._copy("input", self.x), self._copy("weight", self.weight)
        bias = None if self.bias is None else Constant(self.bias)
        return self.builder.arithmetic.gemm(f"{self.prefix}fprop", a, b, bias)

    def grad_input(self, grad_output: Node) -> Node:
        a = self._copy("grad_output", grad_output)
        b = self._copy("weight", self.weight, columnwise=True)
        return self.builder.arithmetic.gemm(f"{self.prefix}dgrad", a, b)

    def grad_weight(self, grad_output: Node) -> Node:
        a = self._copy("grad_output", grad_output, columnwise=True)
        b = self._copy("input", self.saved, columnwise=True)
        return self.builder.arithmetic.gemm(f"{self.prefix}wgrad", a, b)

    def _copy(self, role: str, source: Node, *, columnwise: bool = False) -> Node:
        return self.builder.copy(self.prefix + role, role, source, columnwise=columnwise)
