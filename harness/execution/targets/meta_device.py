"""Meta tensors in place of a GPU's: the call's code runs, and nothing is computed."""

import contextlib
import functools
import inspect
import re
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher, is_scaled_gemm
from quantcheck.harness.execution.targets import gemm_rules, grouped_rules
from quantcheck.harness.execution.targets.known_limits import MIXED_DEVICES
from quantcheck.harness.spec.errors import Unsupported, calling_line
from quantcheck.harness.spec.generations import Generation

META = torch.device("meta")
GEMMS = (
    "_scaled_mm",
    "_scaled_mm_v2",
    "_scaled_grouped_mm",
    "_scaled_grouped_mm_v2",
    "_grouped_mm",
)


class GemmAudit(Watcher):
    """Holds torch's scaled and grouped GEMMs to a generation's rules, inside custom ops too.

    The call would be `traced` by the compiler, or `captured` in a CUDA graph.
    """

    def __init__(self, target: Generation, *, traced: bool = False, captured: bool = False) -> None:
        super().__init__(META)
        self._target, self._traced, self._captured = target, traced, captured
        self._made_on_host: set[int] = set()  # by the storage's address
        self.problems: list[str] = []
        self.audited: Counter[str] = Counter()
        self.unseen: set[str] = set()

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if dispatch.has_python_body(operator):
            traced = self._traced and not dispatch.is_opaque(operator)
            with mock.patch.object(self, "_traced", traced):
                return run()
        self.unseen.add(operator.name())  # compiled code would follow a meta tensor's null pointer
        return operator(*args, **kwargs)

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        if name not in GEMMS:
            if is_scaled_gemm(name):
                self.unseen.add(operator.name())
            return self._run_plainly(operator, args, kwargs)
        given = {
            key: value for key, value, _ in dispatch.declared_arguments(operator, args, kwargs)
        }
        a, b = given["self"], given["mat2"]
        self.audited[name] += 1
        if not all(tensor.is_meta for tensor in pytree.tensors_in(given)):
            self._note(name, "every tensor must be on the GPU, the scales too")
        if "grouped" not in name:
            self._note(name, *gemm_rules.scaled_mm(given, self._target, traced=self._traced))
            if (out := given.get("out")) is not None:
                return out
            return a.new_empty((len(a), b.shape[-1]), dtype=given["out_dtype"] or a.dtype)
        if "scaled" in name:
            self._note(name, *grouped_rules.scaled_grouped_mm(given, self._target))
            return grouped_rules.result(given)
        if self._captured and grouped_rules.reads_offsets(given, self._target):
            self._note(name, "its offsets are read on the host, which no CUDA graph can hold")
        try:
            # CUDA takes float16 and float32 too, which older meta functions refuse.
            if a.dtype == b.dtype and a.dtype in (torch.float16, torch.float32):
                return operator(a.bfloat16(), b.bfloat16(), given["offs"]).to(a.dtype)
            return operator(*args, **kwargs)
        except RuntimeError as error:
            self._note(name, str(error))
            raise

    def _run_plainly(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        """A CPU tensor that the call makes is its fault. An older one may be our CPU run's."""
        on_host = [t for t in pytree.tensors_in((args, kwargs)) if not t.is_meta and t.dim()]
        inherited = operator is not torch.ops.aten.lift_fresh.default and any(
            tensor.is_cuda or _address(tensor) not in self._made_on_host for tensor in on_host
        )
        try:
            result = operator(*args, **kwargs)
        except RuntimeError as error:
            if inherited and re.search(MIXED_DEVICES, str(error)):
                reason = "a tensor that it keeps on this machine's device meets a meta tensor"
                raise Unsupported(reason) from error
            raise
        if not inherited:
            self._made_on_host |= {_address(t) for t in pytree.tensors_in(result) if t.is_cpu}
        return result

    def _note(self, name: str, *broken: str) -> None:
        place = calling_line("step")
        self.problems += [f"{name}: {rule}" + (f"\nat {place}" if place else "") for rule in broken]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class AbsentGpu(types.SimpleNamespace):
    """A device's properties. An error that names this class is about one that we left out."""


def device_properties(target: Generation) -> Any:
    assert target.chip is not None
    major, minor = target.chip.capability
    return AbsentGpu(
        name=target.device_name,
        major=major,
        minor=minor,
        gcnArchName=target.name,
        multi_processor_count=target.chip.multiprocessors,
        shared_memory_per_block_optin=target.chip.shared_memory,
        warp_size=target.chip.vendor.warp_size,
        is_integrated=0,
        # Nominal, for code that only sizes its work by them.
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
    )


@contextlib.contextmanager
def posing_as(target: Generation) -> Iterator[None]:
    """Answer as that GPU would to the usual questions by which a library picks its path."""
    properties = device_properties(target)

    def is_cuda(tensor: Tensor) -> bool:
        return tensor.device.type in ("cuda", "meta")

    real_module = torch.get_device_module

    @functools.wraps(inspect.unwrap(real_module))  # Dynamo looks for `__wrapped__`
    def module_of(device: torch.device | str | None = None) -> Any:
        return torch.cuda if device is None or torch.device(device) == META else real_module(device)

    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device=None: properties,
            get_device_capability=lambda device=None: (properties.major, properties.minor),
            get_device_name=lambda device=None: properties.name,
            device=lambda device: contextlib.nullcontext(),
        ),
        mock.patch.object(Tensor, "is_cuda", property(is_cuda)),
        mock.patch.object(torch, "get_device_module", module_of),
    ):
        yield


@contextlib.contextmanager
def noting_questions() -> Iterator[set[str]]:
    """Which of the calls that meta tensors cannot answer as a GPU would the subject has made."""
    asked: set[str] = set()

    def noting(owner: Any, attribute: str, name: str) -> Any:
        real = getattr(owner, attribute)

        def noted(*args: Any, **kwargs: Any) -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
                asked.add(name)
            return real(*args, **kwargs)

        return mock.patch.object(owner, attribute, noted)

    with (
        noting(torch.cuda, "is_available", "is_available"),
        noting(torch.autocast, "__init__", "autocast"),
    ):
        yield asked
