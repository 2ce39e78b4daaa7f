"""The private and untyped torch API that the reference uses."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch._dynamo
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree
from torch.utils._device import DeviceContext

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T", bound=Tensor)
_M = TypeVar("_M", bound=torch.nn.Module)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
leaves = _pytree.tree_leaves
# Asked here, because the Dynamo of torch 2.11 cannot trace the question.
_AUTOCAST_DEVICES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))


def eager_only(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep Dynamo out of `function` and all that it calls."""
    return cast("Callable[_P, _R]", torch.compiler.disable(function))


def graph_break(message: str) -> None:
    """Break the graph. Under `fullgraph=True` this is an error that quotes `message`."""
    torch._dynamo.graph_break(msg=message)


def has_default_device() -> bool:
    """Whether `with torch.device(...)` or `set_default_device` is in force, even for the CPU."""
    modes = cast("Any", torch.overrides)._get_current_function_mode_stack()
    return any(isinstance(mode, DeviceContext) for mode in modes)


def backward_pass_id() -> int:
    """Tells the running call of `backward` or `autograd.grad` from every other."""
    return torch._C._current_graph_task_id()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def before_load_planning(prepare: Callable[[Any, Any], None]) -> None:
    """Give `prepare` each state that `dcp.load` fills, and the checkpoint's metadata by key."""
    planner = importlib.import_module("torch.distributed.checkpoint").DefaultLoadPlanner
    original = planner.set_up_planner

    @functools.wraps(original)
    def set_up(self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> None:
        if metadata is not None:
            prepare(state_dict, metadata.state_dict_metadata)
        original(self, state_dict, metadata, *args, **kwargs)

    planner.set_up_planner = set_up


def group_named(name: str) -> Any:
    """A process group crosses a custom op's boundary as its `group_name`."""
    return cast("Any", torch._C)._distributed_c10d._resolve_process_group(name)


def at_a_fixed_address(tensor: Tensor) -> Tensor:
    """Inductor refuses to capture a graph that writes to any other input."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def saved_unversioned(tensor: Tensor) -> Tensor:
    """As if it were kept on `ctx`: a compiled backward pass then accepts a later write to it."""
    tracing = cast("Any", proxy_tensor)
    for proxy in tracing._get_proxies(tensor) if tracing.get_proxy_mode() else ():
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True
    return tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def onednn_product(a: Tensor, b: Tensor) -> Tensor | None:
    """a @ b.T on plain CPU matrices. None where a tracer, a mode or autograd must see `mm`."""
    is_plain = all(type(t) is Tensor and t.is_cpu and not t.requires_grad for t in (a, b))
    if torch.compiler.is_compiling() or not is_plain or torch._C._len_torch_dispatch_stack():
        return None
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return None
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return product


def without_guards(*sizes: object) -> contextlib.AbstractContextManager[object]:
    """For a throwaway tensor: allocating one makes the graph depend on which sizes are 1."""
    for size in sizes:
        if isinstance(size, torch.SymInt):
            context: contextlib.AbstractContextManager[object]
            context = size.node.shape_env.suppress_guards()
            return context
    return contextlib.nullcontext()


def wrapper_subclass(
    cls: type[_T], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _T:
    """A tensor with no storage of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def sharing_subclass(cls: type[_T], tensor: Tensor) -> _T:
    """One on the same memory, which a kernel can be given."""
    if type(tensor) is Tensor:
        return Tensor._make_subclass(cls, tensor)
    return Tensor._make_wrapper_subclass(
        cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def shallow_copy(module: _M) -> _M:
    """It shares the submodules, and can have them replaced without changing the original."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


def map_instances(cls: type[_T], function: Callable[[_T], object], nested: Any) -> Any:
    return _pytree.tree_map_only(cls, function, nested)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What an ATen operator changes in place, with lists flattened."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    return leaves(written)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    return torch._scaled_mm(
        a, b, scale_a, scale_b, bias, out_dtype=out_dtype, use_fast_accum=fast_accumulation
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError at once on a CPU. On a GPU it is a device assertion, with no sync."""
    torch._assert_async(condition, message)
