"""Handing a case's shares of the parameters to torch's FSDP2 and DTensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import quantcheck


def whole_shape(case: quantcheck.Case, name: str, axis: int = 0) -> tuple[int, ...]:
    sizes = enumerate(case.params[name].shape)
    return tuple(size * case.mesh.size() if index == axis else size for index, size in sizes)


def adopting(
    case: quantcheck.Case,
    sharded: Mapping[str, Any],
    storage: Callable[[Any], Tensor] = lambda local: local,
) -> Callable[[], None]:
    """Moves the case's parameters into those DTensors' memory. The result hands gradients back."""
    for name, own in sharded.items():
        with torch.no_grad():
            case.params[name].data = storage(own.to_local()).detach().copy_(case.params[name])

    def hand_back() -> None:
        for name, own in sharded.items():
            if own.grad is not None:
                # DTensor leaves a gradient as a partial sum until an optimiser needs it.
                case.params[name].grad = own.grad.redistribute(placements=own.placements).to_local()
                own.grad = None

    return hand_back


class _Root(nn.Module):
    """FSDP2's hooks break a graph, so they go around the compiled call, as in torchtitan."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[..., Any], *args: Any) -> Any:
        return call(*args).clone()  # it warns of a view


def fully_sharded(
    case: quantcheck.Case,
    module: nn.Module,
    call: Callable[..., Any],
    storage: Callable[[Any], Tensor] = lambda local: local,
    **hooks: Any,
) -> quantcheck.Hooked:
    """`module` has whole parameters, under the case's names, and `call` uses it."""
    from torch.distributed.fsdp import fully_shard

    root: Any = fully_shard(_Root(module), mesh=case.mesh, reshard_after_forward=True)
    hand_back = adopting(case, dict(module.named_parameters()), storage)
    return quantcheck.Hooked(call, around=root, after_backward=hand_back, state=root, **hooks)
