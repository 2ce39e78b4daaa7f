"""The oracle for a linear layer that is split between ranks: each rank's GEMM, then joined."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Setting
from quantcheck.harness.ops.chain_builder import ChainedLinear, Source
from quantcheck.harness.ops.sharding import on_rank
from quantcheck.harness.ops.signature import Arg
from quantcheck.harness.oracle.chain.graph import Constant, Node, Step
from quantcheck.harness.oracle.chain.reductions import reduced
from quantcheck.harness.oracle.chain.stages import Copy, parts_of
from quantcheck.harness.oracle.operand import Quantization
from quantcheck.harness.spec.recipes import AmaxOver

Split = Literal["tokens", "inputs", "outputs"]  # the last two are the layer's features
_AXES: dict[str, tuple[Split, Split]] = {
    "input": ("tokens", "inputs"),
    "weight": ("outputs", "inputs"),
    "grad_output": ("tokens", "outputs"),
}


@dataclass(frozen=True)
class ParallelLinear(ChainedLinear):
    """What a rank gathers, its GEMM gets whole. So only the dimension that stays split counts."""

    split: Split
    ranks: int

    def _gemm(self, name: str, a: Source, b: Source, bias: Tensor | None) -> Node:
        arithmetic, name = self.builder.arithmetic, self.prefix + name
        (a_axis, firsts), (b_axis, seconds) = self._parts(*a), self._parts(*b)
        if a_axis == b_axis == 1:
            partials = [arithmetic.gemm(name, *pair) for pair in zip(firsts, seconds, strict=True)]
            return reduced(name, partials, arithmetic.dtype, bias)
        axis = int(a_axis is None)
        biases = [bias] * self.ranks if bias is None or not axis else bias.chunk(self.ranks)
        products = (
            arithmetic.gemm(name, first, second, None if own is None else Constant(own))
            for first, second, own in zip(firsts, seconds, biases, strict=True)
        )
        return Step(lambda *parts: torch.cat(parts, axis), *products, in_one_form=True)

    def _parts(self, role: str, source: Node, columnwise: bool) -> tuple[int | None, list[Node]]:
        """The axis of the copy that is split, and each rank's part of it."""
        if self.split not in _AXES[role]:
            return None, [self._copy(role, source, columnwise)] * self.ranks
        own_axis, over = _AXES[role].index(self.split), self.builder.casts[role].amax_ranks
        axis, ranks = own_axis ^ columnwise, range(self.ranks)
        if over is AmaxOver.WORLD or (over is AmaxOver.LAYER and self.split != "tokens"):
            whole = self._copy(role, source, columnwise)
            cuts = (
                functools.partial(Quantization.part, axis=axis, of=(r, self.ranks)) for r in ranks
            )
            return axis, [Copy(cut, whole) for cut in cuts]
        shares = parts_of(source, own_axis, self.ranks)
        names = (on_rank(self.prefix + role, rank) for rank in ranks)
        return axis, [
            self.builder.copy(name, role, share, columnwise=columnwise)
            for name, share in zip(names, shares, strict=True)
        ]


def on_its_ranks(layer: ChainedLinear, setting: Setting, weight: Arg) -> ChainedLinear:
    if (parallelism := setting.variant.parallelism) is None:
        return layer
    axis = weight.axis(parallelism.features) if parallelism.features else None
    split = "tokens" if axis is None else _AXES["weight"][axis]
    return ParallelLinear(**vars(layer), split=split, ranks=setting.ranks)
