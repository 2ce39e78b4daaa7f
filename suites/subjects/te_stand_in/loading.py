"""Importing TransformerEngine with our own functions in the place of its compiled extension."""

import contextlib
import enum
import functools
import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch

import quantcheck
from quantcheck.harness.execution.simulation.device import posing_as
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.suites.subjects.te_stand_in import casts, gemms, pointwise

EXTENSION = "transformer_engine_torch"
_CUBLASLT = 130000  # CUDA 13.0's, with which grouped layers take their splits to the host
_CUDNN = 91500
# The CPU's, with the methods that only CUDA's has.
_GENERATOR: Any = SimpleNamespace(
    get_state=torch.get_rng_state,
    set_state=torch.set_rng_state,
    clone_state=torch.default_generator.clone_state,
    graphsafe_get_state=torch.default_generator.clone_state,
    graphsafe_set_state=lambda generator: torch.set_rng_state(generator.get_state()),
)


@functools.cache
def load() -> ModuleType:
    """`transformer_engine.pytorch`. From then on, this thread's CPU tensors pose as an H100's."""
    if EXTENSION in sys.modules:
        raise quantcheck.Unsupported("TransformerEngine has loaded its own extension")
    _pose()
    sys.modules[EXTENSION] = _extension()
    with mock.patch("transformer_engine.common.load_framework_extension"):
        library = importlib.import_module("transformer_engine.pytorch")
    # These reach CUDA's generator and its allocator by ways that the pose does not cover.
    torch.cuda.default_generators = (_GENERATOR,)
    library.distributed._lazy_init = lambda: None
    library.distributed._lazy_call = lambda function: function()
    library.QuantizedTensor.untyped_storage = lambda tensor: torch.UntypedStorage(0)
    return library


@functools.cache
def _pose() -> contextlib.ExitStack:
    """Never undone, since compiled code guards on the functions that a pose replaces."""
    stack = contextlib.ExitStack()
    stack.enter_context(posing_as(GENERATIONS["sm90"]))
    return stack


def _extension() -> ModuleType:
    extension = ModuleType(EXTENSION)
    functions = {**casts.FUNCTIONS, **gemms.FUNCTIONS, **pointwise.FUNCTIONS}
    vars(extension).update(
        # Dynamo cannot look into compiled code, so it must not look into these.
        {name: torch.compiler.disable(function) for name, function in functions.items()},
        DType=casts.DType,
        FP8TensorMeta=SimpleNamespace,
        FP8FwdTensors=_numbered("GEMM{}_INPUT GEMM{}_WEIGHT GEMM{}_OUTPUT"),
        FP8BwdTensors=_numbered("GRAD_OUTPUT{} GRAD_INPUT{}"),
        NVTE_Fused_Attn_Backend=_enum("NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"),
        get_cublasLt_version=lambda: _CUBLASLT,
        get_cublasLt_build_version=lambda: _CUBLASLT,
        get_cudnn_version=lambda: _CUDNN,
        get_num_cublas_streams=lambda: 1,
        __getattr__=_absent,
    )
    return extension


def _enum(names: str) -> Any:
    return enum.IntEnum("Constants", names, start=0)


def _numbered(slots: str) -> Any:
    """The columns of an amax history, for up to three GEMMs."""
    return _enum(" ".join(slots.replace("{}", gemm) for gemm in "123"))


class _Absent(type):
    """What the library may name as it is imported. To call it fails the cell."""

    def __getattr__(cls, name: str) -> type:
        return _absent(name, f"{cls.__name__}.")

    def __int__(cls) -> int:  # it may be one of attention's constants
        return id(cls)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the stand-in has no {EXTENSION}.{cls.__name__}")


@functools.cache
def _absent(name: str, prefix: str = "") -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return _Absent(prefix + name, (), {})
