"""The private places where torch and Dynamo take a device, or say which one a tensor is on."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, TensorVariable, TorchInGraphFunctionVariable
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils import _device, _triton

without_torch_function = torch._C.DisableTorchFunction
OperatorNamespace = torch._ops._OpNamespace
TAKING_A_DEVICE = (
    (torch.Tensor, "_make_wrapper_subclass"),
    (_device.DeviceContext, "__init__"),  # of `with torch.device(...)` and the default device
)
CUDA_PRIVATE_ANSWERS = MappingProxyType({"_is_compiled": True, "_device_count_nvml": 1})
# Mixed precision compares devices with the user's, and Dynamo folds calls that give a constant.
ASKING_FOR_THE_USER = frozenset(
    {
        "torch.amp.autocast_mode",
        "torch.amp.grad_scaler",
        "torch.cuda.amp.common",
        "torch._dynamo.variables.torch",
    }
)


def triton_answers() -> dict[Any, dict[str, Any]]:
    """What torch says of Triton where it has a GPU."""
    return {_triton: {"has_triton": _triton.has_triton_package()}}


def prepare(*untraced: Any) -> None:
    """Have torch fill its tables of functions before any is replaced, and Dynamo skip these."""
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    torch._dynamo.trace_rules.get_tensor_method()
    torch.overrides.get_overridable_functions()
    _device._device_constructors()
    frames: Any = importlib.import_module("torch._C._dynamo.eval_frame")
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in untraced:
        frames.set_code_exec_strategy(function.__code__, skip)


def trace_alike(stand_in: Any, real: Any) -> None:
    """Dynamo then calls it, or folds it to a constant, where it would do that with `real`."""
    if torch._dynamo.trace_rules.lookup(real) is TorchInGraphFunctionVariable:
        torch._dynamo.allow_in_graph(stand_in)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Unlike `mock.patch`, it can replace a module's class, and runs no descriptor."""
    own = {"__class__": type(owner), **vars(owner)}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


@contextlib.contextmanager
def tracing_as(gpu: torch.device, is_fooled: Callable[[str], bool]) -> Iterator[None]:
    """Dynamo reads a tensor's device by itself, and no guard tells its graphs from a CPU's."""

    def attribute(posed: object, truth: Callable[[torch.device], object]) -> Callable[..., Any]:
        def read(variable: Any, tx: InstructionTranslator) -> Any:
            if (device := variable.device) is None:
                return None
            poses = device.type == "cpu" and is_fooled(str(tx.f_globals.get("__name__")))
            return ConstantVariable.create(posed if poses else truth(device))

        return read

    with contextlib.ExitStack() as stack:
        for name, read in {
            "device": attribute(gpu, lambda device: device),
            "is_cuda": attribute(True, lambda device: device.type == "cuda"),
            "is_cpu": attribute(False, lambda device: device.type == "cpu"),
        }.items():
            stack.enter_context(replaced(TensorVariable, f"method_attr_{name}", read))
        yield


@contextlib.contextmanager
def without_compiled_code() -> Iterator[None]:
    torch._dynamo.reset_code_caches()
    try:
        yield
    finally:
        torch._dynamo.reset_code_caches()
