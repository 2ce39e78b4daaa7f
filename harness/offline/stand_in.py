"""Meta tensors in place of a GPU's: the call's code runs, and nothing is computed."""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from harness import compat
from harness.errors import calling_line
from harness.execution.watching import Watcher
from harness.offline import gemm_rules
from harness.spec.generations import Generation

META = torch.device("meta")


class GemmAudit(Watcher):
    """Holds torch's scaled and grouped GEMMs to a generation's rules, inside custom ops too."""

    def __init__(self, target: Generation) -> None:
        super().__init__(META)
        self._target = target
        self.problems: list[str] = []
        self.audited: Counter[str] = Counter()
        self.unseen: set[str] = set()

    def custom(
        self, operator: compat.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if compat.has_python_body(operator):
            return run()
        self.unseen.add(operator.name())  # compiled code would follow a meta tensor's null pointer
        return operator(*args, **kwargs)

    def built_in(self, operator: compat.Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        if name not in ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_grouped_mm"):
            return operator(*args, **kwargs)
        given = {key: value for key, value, _ in compat.declared_arguments(operator, args, kwargs)}
        a, b = given["self"], given["mat2"]
        self.audited[name] += 1
        if not all(tensor.is_meta for tensor in compat.tensors_in(given)):
            self._note(name, "every tensor must be on the GPU, the scales too")
        if "grouped" not in name:
            self._note(name, *gemm_rules.scaled_mm(given, self._target))
            if (out := given.get("out")) is not None:
                return out
            return a.new_empty((len(a), b.shape[-1]), dtype=given["out_dtype"] or a.dtype)
        if "scaled" in name:
            self._note(name, *gemm_rules.scaled_grouped_mm(given, self._target))
        elif a.dtype != torch.bfloat16:  # CUDA takes these too, one group at a time
            return operator(a.bfloat16(), b.bfloat16(), given["offs"]).to(a.dtype)
        try:
            return operator(*compat.map_tensors(_as_on_nvidia, args), **kwargs)
        except RuntimeError as error:
            self._note(name, str(error))
            raise

    def _note(self, name: str, *broken: str) -> None:
        place = calling_line("step")
        self.problems += [f"{name}: {rule}" + (f"\nat {place}" if place else "") for rule in broken]


def _as_on_nvidia(tensor: Tensor) -> Tensor:
    return tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.float8_e4m3fnuz else tensor


def device_properties(target: Generation) -> Any:
    assert target.chip is not None
    digits = target.name.removeprefix("sm")
    major, minor = (
        (int(target.name[3]), int(target.name[4])) if target.is_amd else divmod(int(digits), 10)
    )
    return types.SimpleNamespace(
        name=target.peaks[0].card,
        major=major,
        minor=minor,
        gcnArchName=target.name,
        multi_processor_count=target.chip.multiprocessors,
        shared_memory_per_block_optin=target.chip.shared_memory,
        warp_size=target.warp_size,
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

    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device=None: properties,
            get_device_capability=lambda device=None: (properties.major, properties.minor),
            get_device_name=lambda device=None: properties.name,
            device=lambda device: contextlib.nullcontext(),
        ),
        mock.patch.object(Tensor, "is_cuda", property(is_cuda)),
    ):
        yield
