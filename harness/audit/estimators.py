"""What autograd makes of a quantiser: a straight-through estimator, or nobody's gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.audit.products import Estimated, Side, unwatched
from quantcheck.harness.oracle.operand import block_max
from quantcheck.harness.spec.recipes import Cast, ScaleRule

_STEPS = ("Round", "Floor", "Ceil", "Trunc", "Sign")  # whose derivative is zero
_EXTREMES = ("Amax", "Amin", "Aminmax", "Max", "Min")


def estimated(operand: Tensor, rows: Tensor, cast: Cast) -> Estimated:
    """For the gradient of those rows of one of the forward GEMM's operands."""
    with unwatched():
        nowhere = torch.zeros(len(rows), operand.shape[1], dtype=torch.bool)
        if cast.rule is ScaleRule.NONE:
            return Estimated(nowhere, nowhere)
        form = next(Side(operand, rows=rows).operand(cast).legal())
        codes = form.codes if form.shift is None else form.scaled + form.shift
        # A library's own arithmetic may put a zero point one step further.
        slack = 1.0 if cast.zero_point else 0.0
        at_an_end = (codes >= cast.max - slack) | (codes <= cast.min + slack)
        if cast.static_scale and not cast.rule.two_level:
            return Estimated(at_an_end, nowhere)
        sides = (operand, -operand) if cast.zero_point else (operand.abs(),)
        extremes = torch.stack([_is_largest(each, rows, cast) for each in sides]).any(dim=0)
        return Estimated(at_an_end, extremes)


def _is_largest(values: Tensor, rows: Tensor, cast: Cast) -> Tensor:
    height, width = (size or whole for size, whole in zip(cast.block, values.shape, strict=True))
    largest = block_max(values, cast)[rows // height].repeat_interleave(width, dim=1)
    return (values[rows] == largest[:, : values.shape[1]]).cpu()


def is_incidental(y: Tensor, leaf: Tensor) -> bool:
    """Nobody wrote this gradient: autograd runs into a rounding, or finds only the scales."""
    if not y.requires_grad or not leaf.requires_grad:
        return True
    target = torch.autograd.graph.get_gradient_edge(leaf).node
    nodes = _on_the_way(y.grad_fn, target, ())
    if any(isinstance(each, torch.autograd.function.BackwardCFunction) for each in nodes):
        return False
    if not _on_the_way(y.grad_fn, target, (*_STEPS, *_EXTREMES)):
        return True
    # A gradient takes the dtype of its value, so one of eight bits is rounded with no scale.
    sizes: list[int] = []
    for node in nodes - {target}:
        node.register_prehook(
            lambda given: sizes.extend(g.itemsize for g in given if g is not None)
        )
    try:
        torch.autograd.grad(y, leaf, torch.ones_like(y), allow_unused=True)
    except RuntimeError:
        return True
    return 1 in sizes


def _on_the_way(start: Any, target: Any, closed: tuple[str, ...]) -> set[Any]:
    """The nodes of all paths that pass through none of the `closed` kinds."""
    reaches: dict[Any, bool] = {None: False, target: True}

    def search(node: Any) -> bool:
        if node not in reaches:
            is_open = node.name().partition("Backward")[0] not in closed
            reaches[node] = is_open and any([*map(search, _next(node))])
        return reaches[node]

    return {node for node, does in reaches.items() if does} if search(start) else set()


def _next(node: Any) -> Iterator[Any]:
    return (each for each, _ in node.next_functions)
