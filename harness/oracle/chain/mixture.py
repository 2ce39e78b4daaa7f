"""A mixture of experts as a chain: each expert's GEMM on its own rows, and the weighted sum."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain.graph import Node, Step, Use
from quantcheck.harness.oracle.chain.rounded import Rounded
from quantcheck.harness.oracle.chain.stages import Arithmetic, Copy
from quantcheck.harness.oracle.operand import Operand, Quantization
from quantcheck.harness.oracle.rounding import round_nearest


@dataclass(frozen=True)
class Mixture:
    """A *pair* is a token with one of its experts. Pairs are in the order of `expert_ids`."""

    arithmetic: Arithmetic
    expert_ids: Tensor  # [tokens, top_k]. A pair with a negative one gives zeros

    def gemm(self, name: str, a: Node, weight: Callable[[int], Operand], *, by_token: bool) -> Node:
        """A row for each pair, from a copy that has one for each pair, or for each token."""
        ids, top_k = self.expert_ids.flatten(), self.expert_ids.shape[1]
        pairs = {int(expert): (ids == expert).nonzero()[:, 0] for expert in ids[ids >= 0].unique()}

        def given(expert: int) -> Quantization:
            return next(self.arithmetic.suppose(name, weight(expert)).distinct())

        def product(expert: int) -> Node:
            index = pairs[expert] // (top_k if by_token else 1)
            rows = Copy(functools.partial(Quantization.rows, index=index), a)
            # The names are the same for all experts, and so are the choices.
            made = self.arithmetic.gemm(name, rows, Copy(functools.partial(given, expert)))
            return Use(f"{name} result", made)

        def gathered(*parts: Tensor) -> Tensor:
            result = parts[0].new_zeros(len(ids), parts[0].shape[1])
            return result.index_copy_(0, torch.cat([*pairs.values()]), torch.cat(parts))

        return Step(gathered, *map(product, pairs))

    def combined(self, rows: Node, routing_weights: Tensor) -> Node:
        """Summed in float32, or one by one in the activations' dtype: as given, or by expert."""
        weights, dtype = routing_weights.double()[:, :, None], self.arithmetic.dtype
        weighted = Step(lambda each: each.unflatten(0, self.expert_ids.shape) * weights, rows)
        orders = {"given": torch.arange(weights.shape[1]), "by expert": self.expert_ids.argsort()}

        def total(order: str | None, terms: Tensor) -> Tensor:
            if order is None:
                return terms.sum(dim=1)
            in_turn = terms.take_along_dim(orders[order].expand_as(self.expert_ids)[:, :, None], 1)
            return functools.reduce(lambda a, b: round_nearest(a, dtype) + b, in_turn.unbind(1))

        summed = Step(
            total,
            Rounded(weighted, dtype, None),
            options=[None, *orders],
            error=lambda _, terms: SCALING_ERROR * terms.abs().sum(dim=1),
        )
        return Rounded(summed, dtype)
