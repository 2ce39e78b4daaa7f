"""NVIDIA's driver, as far as a library's Python code meets it without going through torch.

That is NVML, by which vLLM chooses its platform, and the import of an extension that links CUDA.
"""

import contextlib
import ctypes
import functools
import re
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NoReturn

from quantcheck.harness.compat import devices
from quantcheck.harness.execution.simulation.stand_ins import Function, is_fooled, thread
from quantcheck.harness.execution.targets.meta_device import device_properties
from quantcheck.harness.spec.errors import Unsupported

_NVML = re.compile(r"(.*/)?libnvidia-ml\.so(\.\d+)*")
_LACKS_CUDA = re.compile(
    r"lib(cuda|cudart|cublas\w*|cudnn\w*|nvrtc|nccl|torch_cuda|c10_cuda)\.so\S*: cannot open"
)
_SUCCESS, _INVALID_ARGUMENT, _NOT_SUPPORTED, _DRIVER_NOT_LOADED = 0, 2, 3, 9  # NVML's statuses

_hollowed: set[str] = set()  # the libraries that imported these outlast the simulation


@contextlib.contextmanager
def cuda_driver() -> Iterator[None]:
    load, create = ctypes.CDLL.__init__, ExtensionFileLoader.create_module
    find = devices.OperatorNamespace.__getattr__

    def load_library(library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if _NVML.fullmatch(str(name)):
            library.__class__, library._name, library._handle = _Nvml, name, 0
        else:
            load(library, name, *args, **kwargs)

    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> types.ModuleType:
        try:
            return create(loader, spec)
        except ImportError as error:
            if not (is_fooled(spec.name) and _LACKS_CUDA.match(str(error))):
                raise
        _hollowed.add(spec.name)
        return _HollowExtension(spec.name)

    def find_operator(namespace: Any, name: str) -> Any:
        try:
            return find(namespace, name)
        except AttributeError:
            if not (_hollowed and thread.target and "support" in name):
                raise
        # Yes leads to a compiled kernel, and a skip. No would lead to a path that no GPU takes.
        return lambda *args, **kwargs: True

    try:
        with (
            devices.replaced(ctypes.CDLL, "__init__", Function(load, load_library)),
            devices.replaced(ExtensionFileLoader, "create_module", create_module),
            devices.replaced(devices.OperatorNamespace, "__getattr__", find_operator),
        ):
            yield
    finally:
        for name in _hollowed:
            if isinstance(sys.modules.get(name), _HollowExtension):
                del sys.modules[name]


class _HollowExtension(types.ModuleType):
    """A GPU's machine imports it, so a library must not fall back to another path without it."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def compiled(*args: Any, **kwargs: Any) -> NoReturn:
            raise Unsupported(f"only a real GPU can run {self.__name__}.{name}, which is compiled")

        return compiled


class _Nvml(ctypes.CDLL):
    """Its bindings keep it and its functions past the simulation, so each call looks again."""

    def __getitem__(self, function: Any) -> Any:
        return functools.partial(_call_nvml, self._name, function)


def _call_nvml(library: str, function: str, *args: Any) -> int:
    if thread.target is None:
        with contextlib.suppress(OSError):
            return int(ctypes.CDLL(library)[function](*args))
    if thread.target is None or thread.target.is_amd:
        return _DRIVER_NOT_LOADED
    gpu = device_properties(thread.target)
    match function.removeprefix("nvml"), args:
        case "Init" | "Init_v2" | "InitWithFlags" | "Shutdown", _:
            pass
        case "DeviceGetCount" | "DeviceGetCount_v2", (count,):
            _write(count, ctypes.c_uint(1))
        case "DeviceGetHandleByIndex" | "DeviceGetHandleByIndex_v2", (index, handle):
            if getattr(index, "value", index) != 0:
                return _INVALID_ARGUMENT
            _write(handle, ctypes.c_void_p(1))  # nobody looks behind it
        case "DeviceGetCudaComputeCapability", (_, major, minor):
            _write(major, ctypes.c_int(gpu.major))
            _write(minor, ctypes.c_int(gpu.minor))
        case "DeviceGetName", (_, name, _):
            _write(name, ctypes.create_string_buffer(gpu.name.encode()))
        case "DeviceGetMemoryInfo", (_, total_free_used):
            _write(total_free_used, (ctypes.c_uint64 * 3)(gpu.total_memory, gpu.total_memory, 0))
        case _:
            return _NOT_SUPPORTED
    return _SUCCESS


def _write(pointer: Any, value: Any) -> None:
    ctypes.memmove(pointer, ctypes.byref(value), ctypes.sizeof(value))
