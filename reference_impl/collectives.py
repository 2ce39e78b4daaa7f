"""Collectives on a process group that is known by its name, as it is inside a custom op."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantcheck.reference_impl.compat import group_named


def largest(values: Tensor, group: str) -> Tensor:
    dist.all_reduce(values := values.clone(), dist.ReduceOp.MAX, group_named(group))
    return values


def summed(values: Tensor, group: str) -> Tensor:
    """In place, if `values` is contiguous."""
    dist.all_reduce(values := values.contiguous(), group=group_named(group))
    return values


def gathered(part: Tensor, group: str, axis: int = 0) -> Tensor:
    """All ranks' parts, joined along `axis`. Not every backend carries every 8-bit format."""
    ranks, sent = group_named(group), part.contiguous()
    sent = sent.view(torch.uint8) if sent.itemsize == 1 else sent
    parts = [torch.empty_like(sent) for _ in range(ranks.size())]
    dist.all_gather(parts, sent, ranks)
    return torch.cat(parts, axis).view(part.dtype)


def own_rows_of_the_sum(values: Tensor, group: str) -> Tensor:
    ranks = group_named(group)
    parts = list(values.contiguous().chunk(ranks.size()))
    dist.reduce_scatter(own := torch.empty_like(parts[0]), parts, group=ranks)
    return own


@torch.library.custom_op("quantcheck::gather_rows", mutates_args=())
def gather_rows(rows: Tensor, group: str) -> Tensor:
    return gathered(rows, group)


@torch.library.custom_op("quantcheck::scatter_rows", mutates_args=())
def scatter_rows(rows: Tensor, group: str) -> Tensor:
    return own_rows_of_the_sum(rows, group)


@torch.library.custom_op("quantcheck::replicate", mutates_args=())
def replicate(values: Tensor, group: str) -> Tensor:
    """A copy, whose gradient is summed over the ranks."""
    return values.clone()


@torch.library.custom_op("quantcheck::all_reduce", mutates_args=())
def all_reduce(values: Tensor, group: str) -> Tensor:
    return summed(values.clone(), group)


def _declare(op: Any, length: Callable[[int, int], int], gradient: Any) -> None:
    def fake(rows: Tensor, group: str) -> Tensor:
        return rows.new_empty(length(rows.shape[0], group_named(group).size()), *rows.shape[1:])

    def remember(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.group = inputs[1]

    op.register_fake(fake)
    op.register_autograd(lambda ctx, g: (gradient(g, ctx.group), None), setup_context=remember)


_declare(gather_rows, lambda rows, ranks: rows * ranks, scatter_rows)
_declare(scatter_rows, lambda rows, ranks: rows // ranks, gather_rows)
_declare(replicate, lambda rows, ranks: rows, all_reduce)
_declare(all_reduce, lambda rows, ranks: rows, replicate)
