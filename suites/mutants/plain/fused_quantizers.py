"""`norm_quant` and `activation_quant` in torch's operators, in steps that can each be replaced."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from quantcheck import Case, Hooked, Rewrite
from quantcheck.reference_impl.passes.inference.quant_fusion import NormQuantFusionPass
from quantcheck.suites.mutants.plain.experts import swiglu
from quantcheck.suites.mutants.plain.linears import Builder
from quantcheck.suites.mutants.plain.schemes import scheme_of
from quantcheck.suites.subjects import reference_serving


def rms(total: Tensor, eps: float) -> Tensor:
    return (total.square().mean(dim=1, keepdim=True) + eps).sqrt()


def norm(
    rms: Callable[[Tensor, float], Tensor] = rms,
    kept: Callable[[Tensor, Tensor], Tensor] = lambda x, total: total,
    measures_before_weight: bool = False,
) -> Builder:
    def build(case: Case) -> Callable[..., Any]:
        quantize, weight = scheme_of(case, "input", columnwise=False), case.params["weight"]

        def call(x: Tensor, residual: Tensor | None = None) -> Any:
            total = x.float() if residual is None else x.float() + residual
            normed = total / rms(total, case.options["eps"])
            amax = normed.abs().amax(dim=1).view(-1, 1, 1, 1)
            scheme = replace(quantize, amax=lambda _: amax) if measures_before_weight else quantize
            y = scheme(normed * weight)
            return y if residual is None else (y, kept(x, total).to(x.dtype, copy=True))

        return call

    return build


def gated(activation: Callable[[Tensor], Tensor] = swiglu, **changes: Any) -> Builder:
    def build(case: Case) -> Callable[[Tensor], Tensor]:
        quantize = replace(scheme_of(case, "input", columnwise=False), **changes)
        return lambda x: quantize(activation(x))

    return build


def fused(graph: fx.Graph) -> int:
    return NormQuantFusionPass().apply(graph)


def fusing(run: Callable[[fx.Graph], int] = fused) -> Builder:
    """The reference's unfused steps, under that pass."""

    def build(case: Case) -> Hooked:
        return replace(reference_serving.norm_quant(case), rewrite=Rewrite(run))

    return build


def with_a_second_norm(graph: fx.Graph) -> int:
    """It fuses beside another user, by computing the norm once more for that one."""
    for node in graph.find_nodes(op="call_function", target=NormQuantFusionPass.producer):
        (item,) = node.users
        with graph.inserting_before(node):
            again = graph.node_copy(node)
            copy = graph.node_copy(item, lambda _, again=again: again)  # type: ignore[misc]
        graph.output_node().replace_input_with(item, copy)
    return fused(graph)


def swapped_halves(x: Tensor) -> Tensor:
    return swiglu(torch.cat(x.chunk(2, dim=1)[::-1], dim=1))
