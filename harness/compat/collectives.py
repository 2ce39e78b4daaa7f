"""The operators behind torch.distributed: what each sends, and what gloo cannot."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantcheck.harness.compat import dispatch, objects, pytree

# By a part of the operator's name.
_KINDS = {
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "broadcast": "broadcast",
    "send": "send",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
}
_ONLY_MOVE = (
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "broadcast_", "send", "recv_", "gather_", "scatter_"),
)


def kind_of(operator: dispatch.Operator) -> str | None:
    name = operator.name().replace("_", "") if objects.is_collective(operator) else ""
    return next((kind for part, kind in _KINDS.items() if part in name), None)


def sent(operator: dispatch.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    given = dispatch.declared_arguments(operator, args, kwargs)
    return pytree.tensors_in([value for name, value, _ in given if not name.startswith("out")])


def is_on_the_default_group(args: Sequence[Any]) -> bool:
    """An operator takes a group boxed, or by its name."""
    world: Any = dist.group.WORLD
    for each in args:
        if isinstance(each, torch.ScriptObject) and "ProcessGroup" in each._type().name():  # type: ignore[attr-defined]
            each = dist.ProcessGroup.unbox(each)
        if getattr(each, "group_name", each if isinstance(each, str) else None) == world.group_name:
            return True
    return False


def is_a_dtensor(result: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(result, module.DTensor)


def plain(result: Any) -> Any:
    """Its values, and its place in autograd, once the collective that it awaits has ended."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return result.clone() if module and isinstance(result, module.AsyncCollectiveTensor) else result


@functools.cache
def teach_gloo_narrow_dtypes() -> torch.library.Library:
    """NCCL moves FP8 and FP4, and gloo refuses them. They travel as bytes, below any watcher."""
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect

    def as_bytes(operator: dispatch.Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
        originals = {}

        def viewed(tensor: Tensor) -> Tensor:
            view = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            originals[id(view)] = tensor
            return view

        given = pytree.map_tensors(viewed, args)
        result = operator.redispatch(keys.remove(key), *given, **kwargs)
        return pytree.map_tensors(lambda tensor: originals[id(tensor)], result)

    for name in _ONLY_MOVE:
        kernel = functools.partial(as_bytes, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, key.name, with_keyset=True)
    return library
