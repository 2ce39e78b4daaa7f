"""FSDP as part of the model's own computation, so that a trace has its collectives as nodes."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from quantcheck.reference_impl.collectives import gather_rows, scatter_rows
from quantcheck.reference_impl.passes.compat import operator_of


def fully_shard(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Each rank keeps its share of every parameter's rows, and gets their mean gradient.

    Call it once, after the model is converted and before an optimiser is made.
    """
    for name, param in model.named_parameters():
        if not param.dim() or len(param) % group.size():
            shape = tuple(param.shape)
            raise ValueError(f"{group.size()} ranks cannot share the rows of {name}, of {shape}")
    for param in model.parameters():
        param.data = param.data.chunk(group.size())[group.rank()].clone()
    gather_on_use(model, group)


def gather_on_use(model: nn.Module, group: dist.ProcessGroup) -> None:
    """For parameters that are shares already. A module sees its own whole while it is called."""
    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(functools.partial(_gather, group.group_name))
            module.register_forward_hook(_release, always_call=True)


def gathers_of(share: fx.Node) -> list[fx.Node]:
    return [user for user in share.users if user.target is operator_of(gather_rows)]


def _gather(group: str, module: nn.Module, args: object) -> None:
    # An attribute hides the parameter of its name, which stays what an optimiser sees.
    for name, share in module.named_parameters(recurse=False):
        vars(module)[name] = _Whole.apply(share, group)


def _release(module: nn.Module, args: object, output: object) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: str) -> Tensor:
        ctx.group = group
        whole: Tensor = gather_rows(share, group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _own_rows_of_the_mean(gradient, ctx.group), None


def _own_rows_of_the_mean(gradient: Tensor, group: str) -> Tensor:
    total: Tensor = scatter_rows(gradient, group)
    return total / (len(gradient) // len(total))
