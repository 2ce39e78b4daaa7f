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
from quantcheck.harness.spec.parallelism import Tokens
from quantcheck.harness.spec.recipes import Cast

# An operand: its role, its values, and whether a GEMM takes its column-wise copy.
Source = tuple[str, Node, bool]


class ChainBuilder:
    def __init__(self, setting: Setting, history: History) -> None:
        recipe, dtype = setting.recipe, setting.variant.dtype
        split = setting.variant.parallelism
        shares = setting.ranks if split and split.tokens in (Tokens.SEQUENCE, Tokens.BATCH) else 1
        self.arithmetic = Arithmetic(
            dtype, setting.accumulator, recipe.bfloat16_products, setting.suppose, shares
        )
        self.backward_override = dict(setting.variant.options).get("backward_override")
        self.casts, self._history = recipe.casts, history
        by_block = any(map(rounds_by_block, recipe.casts.values()))
        self._chain = Chain(dtype, rounds_by_block=by_block, noisy=setting.accumulator.is_short)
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
        return self.arithmetic.copy(label, source, self.casts[role], earlier, columnwise=columnwise)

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
        a, b = ("input", self.x, False), ("weight", self.weight, False)
        return self._gemm("fprop", a, b, self.bias)

    def grad_input(self, grad_output: Node) -> Node:
        a, b = ("grad_output", grad_output, False), ("weight", self.weight, True)
        return self._gemm("dgrad", a, b, None)

    def grad_weight(self, grad_output: Node) -> Node:
        a, b = ("grad_output", grad_output, True), ("input", self.saved, True)
        return self._gemm("wgrad", a, b, None)

    def _gemm(self, name: str, a: Source, b: Source, bias: Tensor | None) -> Node:
        copies, added = (self._copy(*a), self._copy(*b)), None if bias is None else Constant(bias)
        return self.builder.arithmetic.gemm(self.prefix + name, *copies, added)

    def _copy(self, role: str, source: Node, columnwise: bool) -> Node:
        builder, name = self.builder, self.prefix + role
        if columnwise and builder.backward_override and role != "grad_output":
            if builder.backward_override == "dequantized":
                source = builder.round_trip(name, source, role)
            role = "grad_output"  # whose cast then leaves it as it is
        return builder.copy(name, role, source, columnwise=columnwise)
