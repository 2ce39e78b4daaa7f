"""Part of `contract`: a call keeps within its tensors, and writes all of what it returns."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness import compat
from harness.execution.instance import same_bits
from harness.execution.trial import Trial
from harness.execution.watching import Watcher
from harness.ops.inputs import Inputs

# As FP8, 16-bit or float32 values, the first is NaN and the second is finite and very large.
_POISONS = (0xFF, 0x7B)
_BAND = 1 << 14  # bytes, which keeps any alignment


def problems(trial: Trial, inputs: Inputs) -> Iterator[str]:
    overruns: list[str] = []

    def run_with(byte: int, bands: bool = True) -> dict[str, Any]:
        torch.manual_seed(0)
        try:
            with _GuardedAllocations(trial.device, byte, bands) as allocations:
                instance = trial.eager()
                results = instance.step(instance.stage(inputs))
        except RuntimeError as error:
            if not bands or "not resizable" not in str(error):
                raise
            return run_with(byte, bands=False)  # a tensor between bands cannot grow
        overruns.extend(allocations.overruns())
        observed = instance.observe(inputs, results).results.items()
        return {name: trial.op.specified(trial.setting, inputs.sample, r) for name, r in observed}

    clean, again = run_with(0), run_with(0)
    for byte in _POISONS:
        for name, result in run_with(byte).items():
            if same_bits(clean[name], again[name]):
                changed = not same_bits(clean[name], result)
            else:  # not repeatable, as with atomics, so only NaN is evidence
                changed = _has_nan(result) and not _has_nan(clean[name])
            if changed:
                yield (
                    f"expected {name} not to depend on uninitialised memory, or on what lies "
                    "beside a tensor, but it does"
                )
    yield from overruns


def _has_nan(result: object) -> bool:
    return any(t.isnan().any() for t in compat.tensors_in(result) if t.element_size() > 1)


class _GuardedAllocations(Watcher):
    """Fills fresh memory with one byte, and puts a band of it on either side of each tensor."""

    _UNFILLED = frozenset(
        {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
    )
    _FILLED = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"})

    def __init__(self, device: torch.device, byte: int, bands: bool) -> None:
        super().__init__(device)
        self._byte, self._bands = byte, bands
        self._guarded: list[tuple[str, Tensor]] = []

    def built_in(self, operator: compat.Operator, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        if name not in self._UNFILLED | self._FILLED or "out" in kwargs or result.is_meta:
            return result
        if name in self._UNFILLED:
            result.untyped_storage().fill_(self._byte)
        if not self._bands or not result.numel() or result.device.type != self.device.type:
            return result
        size = result.untyped_storage().nbytes()
        whole = torch.full((size + 2 * _BAND,), self._byte, dtype=torch.uint8, device=result.device)
        self._guarded.append((f"{result.dtype} {tuple(result.shape)}", whole))
        # A storage of its own, so that the tensor has no offset.
        inner = whole.untyped_storage()[_BAND : _BAND + size].copy_(result.untyped_storage())
        return result.new_empty(0).set_(inner, 0, result.shape, result.stride())

    def overruns(self) -> Iterator[str]:
        for what, whole in self._guarded:
            for side, band in (("before", whole[:_BAND]), ("after", whole[-_BAND:])):
                if (band != self._byte).any():
                    yield f"expected no write outside a tensor, saw one {side} a {what}"
