"""What torch's tensor subclasses and collectives hold, and which of its objects hold no data."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from quantcheck.harness.compat import dispatch, pytree

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_MACHINERY = (
    "torch._C._distributed_c10d",
    "torch._dynamo",
    "torch._functorch",
    "torch._inductor",
    "torch._library",
    "torch._ops",
    "torch.cuda",
    "torch.distributed.device_mesh",
    "torch.distributed.distributed_c10d",
    "torch.distributed.fsdp",
    "torch.fx",
    "torch.library",
    "torch.utils.hooks",
)
# The attributes in which a module has its members by name.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")


@functools.cache
def module_bookkeeping() -> frozenset[str]:
    """The attributes that every module has, such as its hooks."""
    return frozenset(vars(nn.Module())) - {"training"}


def is_machinery(kind: type) -> bool:
    """A handle on an operator, a compiler, a stream or other ranks."""
    return f"{kind.__module__}.".startswith(tuple(f"{name}." for name in _MACHINERY))


def writes_to(tensor: Tensor) -> int:
    """How many autograd has counted. It sees none through `.data`, nor a kernel's."""
    return 0 if tensor.is_inference() else tensor._version


def is_fake(value: object) -> bool:
    """What the compiler traces with, and a library's cache may be left holding."""
    return isinstance(value, FakeTensor | FunctionalTensor)


def opened(tensor: Any) -> tuple[dict[str, Tensor], object]:
    """The tensors in a wrapper subclass by name, and what else says how to read them."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: held for name in names if isinstance(held := getattr(tensor, name), Tensor)}
    # A DTensor's own context also has caches, which the compiler fills in another way.
    return inner, str(tensor.placements) if is_spread(tensor) else context


def is_spread(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def spread_like(tensor: Any, values: Tensor) -> Tensor:
    """`values`, which every rank has whole, as a gradient for `tensor`, which may be a DTensor."""
    if not is_spread(tensor):
        return values
    module = sys.modules["torch.distributed.tensor"]
    placements = [module.Replicate() if p.is_partial() else p for p in tensor.placements]
    spread: Tensor = module.distribute_tensor(
        values, tensor.device_mesh, placements, src_data_rank=None
    )
    return spread


def is_collective(operator: dispatch.Operator) -> bool:
    return operator.namespace in _COLLECTIVES


def arrived(tensor: Tensor) -> Tensor:
    """Its values, once any collective that writes them has ended."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module and isinstance(tensor, module.AsyncCollectiveTensor):
        return arrived(tensor.trigger_wait())
    if pytree.is_wrapper_subclass(type(tensor)):
        for inner in opened(tensor)[0].values():
            arrived(inner)
    elif dist.is_available() and dist.is_initialized() and tensor.layout == torch.strided:
        torch.ops._c10d_functional.wait_tensor(tensor.detach())
    return tensor


def finish(result: object) -> None:
    """Wait for the collectives that this came from."""
    for leaf in pytree.leaves(result):
        if isinstance(leaf, Tensor):
            arrived(leaf)
        elif isinstance(leaf, torch.ScriptObject):
            dist.Work.unbox(leaf).wait()


def has_native_body(operator: dispatch.Operator, device: torch.device) -> bool:
    """Whether what it runs is compiled code, whose writes no dispatch mode need see."""
    name = operator.name().replace("::", "/")
    keys = device.type.upper(), "CompositeExplicitAutograd", "Autograd", ""
    return not any(f"{name}/{key}" in torch.library._impls for key in keys)
