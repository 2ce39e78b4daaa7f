"""Triton launches: real on a GPU, and interpreted on a CPU."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from quantcheck.harness.compat.triton.dots import TensorCores
    from quantcheck.harness.compat.triton.kernels import Launch

_Context = contextlib.AbstractContextManager[object]

# In a simulation, what sums the dots of a launch with so many warps.
tensor_cores: ContextVar[Callable[[int], "TensorCores"]] = ContextVar("tensor_cores")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def keep_kernels_compilable() -> None:
    """Under TRITON_INTERPRET no kernel could be built. Call this before Triton is imported."""
    if has_triton():
        asked = os.environ.pop("TRITON_INTERPRET", None)
        from quantcheck.harness.compat.triton.kernels import ignore_interpreter_switch

        ignore_interpreter_switch()
        if asked is not None:  # a library may read it to decide that CPU tensors will do
            os.environ["TRITON_INTERPRET"] = asked


def interpreter_is_switched_on() -> bool:
    if not has_triton():
        return False
    from quantcheck.harness.compat.triton.kernels import interpreter_switch

    return interpreter_switch()


def running_kernels(
    device: torch.device,
    seen: Callable[["Launch", Any], object] = lambda launch, compiled: None,
    around: Callable[["Launch"], _Context] = contextlib.nullcontext,
) -> _Context:
    """`seen` gets each launch and, on a GPU, its compiled kernel. The innermost context counts."""
    if not has_triton():
        return contextlib.nullcontext()
    from quantcheck.harness.compat.triton.kernels import intercepted

    def run(alternatives: Sequence["Launch"]) -> Any:
        launch, compiled = alternatives[0], None
        if device.type == "cuda":
            with around(launch):
                compiled = launch.run()
        else:
            try:
                cores = tensor_cores.get(None)
                with around(launch):
                    launch.interpret(cores(launch.warps) if cores else None)
            except AssertionError:  # the autotuner passes over a failed `static_assert`
                if len(alternatives) == 1:
                    raise
                return run(alternatives[1:])
        seen(launch, compiled)
        return compiled

    return intercepted(run, autotune=device.type == "cuda")
