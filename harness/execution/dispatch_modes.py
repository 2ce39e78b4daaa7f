"""Seeing every operator that a call runs, inside custom ops and tensor subclasses too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from quantcheck.harness.compat import dispatch, objects, pytree
from quantcheck.harness.results.records import EMULATED, NATIVE

_BUILT_IN = ("aten", "prims", "prim", "profiler", "fsdp")
PLAIN_GEMMS = frozenset({"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"})


def is_scaled_gemm(name: str) -> bool:
    return name.startswith("_scaled_") and "mm" in name


class Watcher(dispatch.WatchingMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        return run()

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(pytree.is_wrapper_subclass, types)):
            return NotImplemented  # the subclass then runs its own ops, under this mode

        def run() -> Any:
            if not dispatch.is_higher_order(func) and objects.is_collective(func):
                return func(*args, **kwargs)  # its body is a backend's
            with self:
                return dispatch.run_body(func, self.device, args, kwargs)

        if dispatch.is_higher_order(func) or dispatch.is_composite(func):
            return run()
        if func.namespace in _BUILT_IN:
            return self.built_in(func, args, kwargs)
        return self.custom(func, args, kwargs, run)


class GemmWatcher(Watcher):
    """Tells a call that multiplies on low-precision tensor cores from one that emulates them."""

    # Products with a matrix this small transform an operand, as the Hadamard rotation does.
    _TRANSFORM_SIZE = 32

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._scaled = self._plain = self._emulating_kernel = False

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        self._scaled |= is_scaled_gemm(name) or name == "_int_mm"
        if name in PLAIN_GEMMS:
            self._plain |= max(pytree.tensors_in(args)[-1].shape[-2:]) > self._TRANSFORM_SIZE
        return operator(*args, **kwargs)

    def launched(self, *, multiplies: bool, native: bool) -> None:
        """Count a Triton kernel."""
        self._scaled |= native
        self._emulating_kernel |= multiplies and not native

    def path(self, *, hardware_has_gemm: bool, has_plain_layers: bool) -> str | None:
        """None where the GEMM is compiled code of the subject's own, which cannot be seen into."""
        if not hardware_has_gemm or (self._plain and not (has_plain_layers and self._scaled)):
            return EMULATED
        # A kernel beside native GEMMs may only transform an operand.
        return NATIVE if self._scaled else EMULATED if self._emulating_kernel else None


class OpacityWatcher(Watcher):
    """Knows whether the code that is running is hidden from the compiler by a custom op."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.hidden = False

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        outer, self.hidden = self.hidden, self.hidden or dispatch.is_opaque(operator)
        try:
            return run()
        finally:
            self.hidden = outer
