"""CPU tensors that answer as a GPU's, and torch's device functions that answer as that GPU."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from quantcheck.harness.compat import devices
from quantcheck.harness.execution.simulation.autocast import cuda_autocast
from quantcheck.harness.execution.simulation.driver import cuda_driver
from quantcheck.harness.execution.simulation.stand_ins import (
    Attribute,
    Function,
    GeneratorType,
    is_fooled,
    on_host,
    thread,
    toolkit_version,
)
from quantcheck.harness.execution.targets.meta_device import device_properties
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.generations import Generation

HOST, GPU = torch.device("cpu"), torch.device("cuda", 0)
_FACTORIES = (
    "arange as_tensor asarray empty empty_like empty_permuted empty_strided eye full full_like "
    "linspace load logspace normal ones ones_like rand rand_like randint randint_like randn "
    "randn_like randperm scalar_tensor tensor tril_indices triu_indices zeros zeros_like "
    "hann_window hamming_window sparse_coo_tensor"
)
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"

_Patch = tuple[Any, str, Any]

_one_at_a_time = threading.RLock()  # patches are undone in the order in which they were made


@contextlib.contextmanager
def posing_as(target: Generation) -> Iterator[None]:
    with _one_at_a_time, contextlib.ExitStack() as stack:
        if thread.target is None:
            devices.prepare(Function.__call__, Attribute.__get__, GeneratorType.__call__)
            for owner, name, value in (*_arguments(), *_tensors(), *_queries(), *_autocast()):
                stack.enter_context(devices.replaced(owner, name, value))
            stack.enter_context(devices.tracing_as(GPU, is_fooled))
            stack.enter_context(cuda_autocast())
            stack.enter_context(cuda_driver())
        stack.enter_context(mock.patch.object(thread, "target", target))
        yield


def _placing_on_host(real: Any) -> Function:
    """torch's own code passes the user's device on, so this holds for it too."""

    def posed(*args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return real(*map(on_host, args), **{key: on_host(value) for key, value in kwargs.items()})

    return Function(real, posed, for_all=True)


def _arguments() -> Iterator[_Patch]:
    places: list[tuple[Any, str]] = [(torch, name) for name in _FACTORIES.split()]
    places += [(Tensor, name) for name in _METHODS.split()]
    places += [(torch.fft, name) for name in ("fftfreq", "rfftfreq")]
    for owner, name in (*places, *devices.TAKING_A_DEVICE):
        yield owner, name, _placing_on_host(getattr(owner, name))
    yield torch, "Generator", GeneratorType("Generator", (), {"__module__": "torch"})


def _tensors() -> Iterator[_Patch]:
    move = _placing_on_host(Tensor.to)

    def taking_an_index(real: Any) -> Callable[..., Any]:
        def to(held: Any, *args: Any, **kwargs: Any) -> Any:
            return real(held, *("cpu" if type(each) is int else each for each in args), **kwargs)

        return to

    to, move_module = taking_an_index(move), _placing_on_host(torch.nn.Module.to)
    yield from _replacing(torch.nn.Module, for_all=True, to=taking_an_index(move_module))
    # A test may keep the copy, to see what an operator in place has changed.
    yield from _replacing(Tensor, cpu=lambda tensor, **layout: tensor.clone(**layout))

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
        return move(tensor, "cpu", **layout)

    yield from _replacing(
        Tensor, for_all=True, to=to, cuda=cuda, pin_memory=lambda x, *_: x.clone()
    )
    for name, answer in {"get_device": GPU.index, "record_stream": None}.items():
        yield _answering(Tensor, name, answer)
    for name, value in {"device": GPU, "is_cuda": True, "is_cpu": False}.items():
        yield Tensor, name, Attribute(Tensor, name, value)
    yield devices.FakeTensor, "device", Attribute(devices.FakeTensor, "device", GPU)


def _replacing(owner: Any, *, for_all: bool = False, **posed: Any) -> Iterator[_Patch]:
    for name, function in posed.items():
        yield owner, name, Function(getattr(owner, name), function, for_all=for_all)


def _answering(owner: Any, name: str, answer: Any) -> _Patch:
    """`answer` may be a function of the target."""

    def posed(*args: Any, **kwargs: Any) -> Any:
        return answer(thread.target) if callable(answer) else answer

    # torch calls these only on a user's behalf, since it knows of no GPU.
    for_all = "get_device_" in name or owner is torch.cuda.nvtx
    return owner, name, Function(getattr(owner, name), posed, for_all=for_all)


def _free_and_total_memory(target: Generation) -> tuple[int, int]:
    return (device_properties(target).total_memory,) * 2


def _queries() -> Iterator[_Patch]:
    cuda = torch.cuda
    shared: dict[str, Any] = {"is_available": True, "device_count": 1, "synchronize": None}
    shared |= dict.fromkeys(("set_stream", "empty_cache", "reset_peak_memory_stats"))
    shared |= {"current_stream": _DEFAULT_STREAM}
    answers: dict[Any, dict[str, Any]] = {
        cuda: {
            **shared,
            **dict.fromkeys(("init", "set_device")),
            **dict.fromkeys(("is_initialized", "is_bf16_supported"), True),
            **devices.CUDA_PRIVATE_ANSWERS,
            "current_device": GPU.index,
            "is_tf32_supported": lambda target: not target.is_amd,
            "get_device_properties": device_properties,
            "get_device_capability": lambda target: target.chip.capability,
            "get_device_name": lambda target: target.device_name,
            "mem_get_info": _free_and_total_memory,
            "is_current_stream_capturing": False,
            "default_stream": _DEFAULT_STREAM,
            "stream": lambda target: contextlib.nullcontext(),
        },
        torch.accelerator: {
            **shared,
            "current_accelerator": torch.device(GPU.type),
            "current_device_index": GPU.index,
            "set_device_index": None,
            "get_memory_info": _free_and_total_memory,
        },
        torch: {"get_default_device": GPU},
        torch.backends.cuda: {"is_built": True},
        cuda.nvtx: dict.fromkeys(("range_push", "range_pop", "mark")),
        cuda.Stream: {"__new__": lambda target: _Stream()},
        cuda.Event: {"__new__": lambda target: _Event()},
        **{
            context: dict.fromkeys(("__init__", "__enter__", "__exit__"))
            for context in (cuda.device, cuda.device_of, torch.accelerator.device_index)
        },
        **devices.triton_answers(),
    }
    for owner, named in answers.items():
        yield from (_answering(owner, name, answer) for name, answer in named.items())
    yield from _replacing(
        cuda,
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
    )
    yield from _replacing(
        cuda,
        for_all=True,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    module_of = torch.get_device_module
    yield from _replacing(torch, get_device_module=lambda device=None: module_of(device or GPU))
    yield torch.version, "__class__", _Version


class _Version(types.ModuleType):
    cuda, hip = toolkit_version("cuda", "13.0", amd=False), toolkit_version("hip", "7.0", amd=True)


class _Event:
    """Every operator has finished when it returns, so there is nothing to wait for."""

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        raise Unsupported("nothing is timed on a simulated GPU")


class _Stream(_Event, contextlib.nullcontext[None]):
    device, cuda_stream = GPU, 0
    wait_stream = wait_event = _Event._nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


_DEFAULT_STREAM = _Stream()


def _autocast() -> Iterator[_Patch]:
    """The CPU's takes the place of CUDA's."""
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    yield torch.autocast, "__init__", _placing_on_host(torch.autocast.__init__)
    yield from _replacing(
        torch,
        is_autocast_enabled=lambda device_type="cuda": enabled(on_host(device_type)),
        get_autocast_dtype=lambda device_type: dtype(on_host(device_type)),
        get_autocast_gpu_dtype=lambda: dtype("cpu"),
    )
