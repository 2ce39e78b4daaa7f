"""torch's dispatcher: seeing each operator, and what its schema and its fake declare."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _python_dispatch

from quantcheck.harness.compat import pytree

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
unwatched = _python_dispatch._disable_current_modes
scaled_mm = torch._scaled_mm
without_function_modes = torch._C.DisableTorchFunction  # and without subclasses' functions


class WatchingMode(DispatchMode):
    """One that also sees into compiled functions."""

    supports_higher_order_operators = True

    _depth = 0
    _mask: Any = None  # the class that it has changed

    def __enter__(self) -> Any:
        """torch's `causal_lower_right` raises under any mode, which types its tensor first."""
        if not self._depth and "torch._dynamo" in sys.modules:  # which that module imports
            mask = importlib.import_module("torch.nn.attention.bias").CausalBias
            if "__new__" not in vars(mask):
                self._mask, mask.__new__ = mask, staticmethod(_new_unwatched)
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        self._depth -= 1
        if self._mask and not self._depth:
            del self._mask.__new__
            self._mask = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Without this, a compiled function silently runs eagerly, even after the mode is gone.
        return True


def _new_unwatched(kind: type[torch.Tensor], *sizes: Any, **named: Any) -> torch.Tensor:
    with unwatched():
        return torch.Tensor.__new__(kind, *sizes, **named)


def current_dispatch_mode() -> object:
    return _python_dispatch._get_current_dispatch_mode()


def handles_operators(types: Sequence[type]) -> bool:
    """Of the tensors' types that a mode is given: whether one has operators, and is no tracer's.

    `.data` gives a mode the type of any subclass, such as `Parameter`.
    """
    plain = torch._C._disabled_torch_dispatch_impl
    subclasses = (kind for kind in types if getattr(kind, "__torch_dispatch__", plain) is not plain)
    return any(not issubclass(kind, FakeTensor | FunctionalTensor) for kind in subclasses)


def is_traced(tensor: torch.Tensor) -> bool:
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy_mode is not None or isinstance(tensor, FakeTensor | FunctionalTensor)


def is_higher_order(operator: object) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


@functools.cache
def is_composite(operator: Operator) -> bool:
    """Made of other operators. Inside a custom op, these reach a mode whole.

    A few, such as `silu_backward`, have a kernel of their own beside that, which is what runs.
    """
    name, has = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name):
        return False
    return has(name, "CompositeImplicitAutograd") and not (has(name, "CPU") or has(name, "CUDA"))


def has_python_body(operator: Operator) -> bool:
    """Whether what it runs on a GPU was registered from Python."""
    name = operator.name().replace("::", "/")
    return any(
        f"{name}/{key}" in torch.library._impls for key in ("CUDA", "CompositeExplicitAutograd")
    )


def is_written_in_python(operator: Operator) -> bool:
    name = operator.name().replace("::", "/")
    return has_python_body(operator) or f"{name}/CPU" in torch.library._impls


def is_opaque(operator: Operator) -> bool:
    """The compiler traces into a `triton_op`, and into no other custom op."""
    definition = torch._library.custom_ops._maybe_get_opdef(operator)
    return definition is None or FunctionalTensorMode not in definition._torch_dispatch_fns


def run_body(operator: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run an op's own code, under whichever mode is active."""
    keys = torch._C.DispatchKey
    if is_higher_order(operator):
        return operator.py_kernels[keys.CompositeExplicitAutograd](*args, **kwargs)
    key = keys.CUDA if device.type == "cuda" else keys.CPU
    if device.type == "meta":  # which stands in for a GPU
        key = keys.CUDA if has_python_body(operator) else keys.Meta
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def declared_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Any, bool]]:
    """Each argument's name and value, and whether the schema declares it mutated."""
    for position, argument in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        yield argument.name, value, argument.alias_info is not None and argument.alias_info.is_write


def custom_operator(function: Any) -> Operator | None:
    """Given its overload, or its name if it has only one."""
    if namespace_of(function) in (None, "aten"):
        return None
    if isinstance(function, torch._ops.OpOverloadPacket) and len(function.overloads()) == 1:
        function = getattr(function, function.overloads()[0])
    return function if isinstance(function, Operator) else None


def written_by(operator: Operator, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Of one that returns nothing."""
    if operator._schema.returns:
        return []
    declared = declared_arguments(operator, args, kwargs)
    return pytree.tensors_in([value for _, value, is_written in declared if is_written])


def declares_aliasing(operator: Operator) -> bool:
    return any(result.alias_info is not None for result in operator._schema.returns)


def has_fake(operator: Operator) -> bool:
    definition = torch._library.custom_ops._maybe_get_opdef(operator)
    if definition is not None:
        return definition._abstract_fn is not None
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"))


def run_fake(operator: Operator, args: Any, kwargs: Any) -> Any:
    shape_env = importlib.import_module("torch.fx.experimental.symbolic_shapes").ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env, static_shapes=True, allow_fallback_kernels=False)
    with unwatched():
        args, kwargs = pytree.map_tensors(lambda t: mode.from_tensor(t.detach()), (args, kwargs))
        with mode:
            return operator(*args, **kwargs)


@functools.cache
def autocast_only_on_cuda() -> list[Operator]:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    found = [name for name in names if has(name, "AutocastCUDA") and not has(name, "AutocastCPU")]
    parts = (name.removeprefix("aten::").partition(".") for name in sorted(found))
    return [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in parts]


@contextlib.contextmanager
def autocasting(operators: Sequence[Operator], cast: Callable[..., Any]) -> Iterator[None]:
    """Under the CPU's autocast, `cast(operator, args, kwargs)` then gives their arguments."""
    own_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def kernel(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(own_key):
            args, kwargs = cast(operator, args, kwargs)
            return operator(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator in operators:
            library.impl(operator, functools.partial(kernel, operator), "AutocastCPU")
        yield


def namespace_of(function: object) -> str | None:
    """Of an operator, with or without its overload. None for any other function."""
    packet: Any = getattr(function, "overloadpacket", function)
    if isinstance(packet, torch._ops.OpOverloadPacket):
        return str(packet._qualified_op_name).partition("::")[0]
    return getattr(function, "namespace", None)
