"""`moe`, expert by expert, in steps that can each be replaced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck import Case, Scaled
from quantcheck.suites.mutants.plain.kernels import decoded
from quantcheck.suites.mutants.plain.linears import Builder, float32_matmul
from quantcheck.suites.mutants.plain.schemes import Scheme, scheme_of


def swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(approximate: str = "tanh") -> Callable[[Tensor], Tensor]:
    def activation(hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, dim=-1)
        return F.gelu(gate, approximate=approximate) * up

    return activation


def clamped_swiglu(lowest_gate: float | None = None) -> Callable[[Tensor], Tensor]:
    def activation(hidden: Tensor) -> Tensor:
        gate, up = hidden.float().chunk(2, dim=-1)
        gate = gate.clamp(lowest_gate, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)

    return activation


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows * weights[:, :, None]).sum(dim=1)


def added_in_turn(rows: Tensor, weights: Tensor) -> Tensor:
    """In the activations' dtype, as `index_add_` does."""
    total = torch.zeros_like(rows[:, 0])
    for row, weight in zip(rows.unbind(1), weights.to(rows.dtype).unbind(1), strict=True):
        total += row * weight[:, None]
    return total


@dataclass(frozen=True)
class Mixture:
    case: Case
    activation: Callable[[Tensor], Tensor] = swiglu
    combine: Callable[[Tensor, Tensor], Tensor] = weighted_sum
    routed: Callable[[Tensor], Tensor] = lambda ids: ids
    scales_of: Callable[[int], int] = lambda expert: expert
    hidden_scheme: Callable[[Scheme], Scheme] = lambda scheme: scheme
    hidden_scale: str = "hidden"

    def __call__(self, x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor) -> Tensor:
        first = second = scheme_of(self.case, "input", columnwise=False)
        if self.case.scales:
            second = replace(first, decode=lambda *_: self.case.scales[self.hidden_scale])
        ids = self.routed(ids)
        hidden = self._layer(first(x).repeat_interleave(ids.shape[1], dim=0), gate_up, ids)
        rows = self._layer(self.hidden_scheme(second)(self.activation(hidden)), down, ids)
        return self.combine(rows.unflatten(0, ids.shape), weights).to(x.dtype)

    def _layer(self, rows: Tensor, weights: Any, ids: Tensor) -> Tensor:
        result = rows.new_zeros(len(rows), weights.data.shape[1], dtype=self.case.dtype)
        for expert in ids[ids >= 0].unique().tolist():
            scales = (each[self.scales_of(expert)] for each in weights[1:] if each is not None)
            weight = decoded(Scaled(weights.data[expert], *scales), self.case.recipe.weight.block)
            own = ids.flatten() == expert
            result[own] = float32_matmul(rows[own], weight).to(result.dtype)
        return result


def mixture(**changes: Any) -> Builder:
    return lambda case: Mixture(case, **changes)
