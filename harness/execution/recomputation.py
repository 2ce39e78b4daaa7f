"""Watching a checkpointed step: what it holds for its backward pass, and what it computes again."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.instance import Instance
from quantcheck.harness.execution.probes import listening
from quantcheck.harness.ops.samples import Inputs

_FORWARD_FIELDS = ("input", "output")


def forward_values(instance: Instance, inputs: Inputs) -> dict[tuple[str, str], list[Tensor]]:
    """By layer and field: what its probe saw in one step, each time that it ran."""
    seen: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def note(layer: str, field: str, values: Tensor) -> None:
        if field in _FORWARD_FIELDS:
            seen[layer, field].append(values.detach().to("cpu", copy=True))

    with listening(note):
        instance.run(inputs)
    return dict(seen)


def held_activations(
    instance: Instance, inputs: Inputs, blocks: Sequence[Sequence[str]]
) -> list[int]:
    """For each block's layers: the bytes that it still holds when the forward pass has ended."""
    watcher, staged = _Activations(instance.case.device, blocks), instance.stage(inputs)
    with listening(watcher.probed), watcher:
        instance.step(staged)
    return watcher.held or [0] * len(blocks)


class _Activations(Watcher):
    """Follows all that is made from a block's probes, until its last layer has answered.

    What is made from weights alone is no activation, so a subject may keep their casts.
    """

    def __init__(self, device: torch.device, blocks: Sequence[Sequence[str]]) -> None:
        super().__init__(device)
        self.held: list[int] | None = None
        self._blocks, self._seen = blocks, set[tuple[str, str]]()
        self._storages = [weakref.WeakSet[torch.UntypedStorage]() for _ in blocks]
        self._open: weakref.WeakSet[torch.UntypedStorage] | None = None

    def probed(self, layer: str, field: str, values: Tensor) -> None:
        if self.held is not None:
            return
        if field not in _FORWARD_FIELDS or (layer, field) in self._seen:
            gc.collect()
            self.held = [sum(each.nbytes() for each in block) for block in self._storages]
            self._open = None
            return
        self._seen.add((layer, field))
        for layers, storages in zip(self._blocks, self._storages, strict=True):
            if (layer, field) == (layers[-1], "output"):
                self._open = None
            elif layer in layers:
                self._open = storages
                storages.add(values.untyped_storage())

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        return self._followed(operator(*args, **kwargs), (args, kwargs))

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if operator.namespace == "quantcheck_harness":  # a probe's record is not the subject's
            return operator(*args, **kwargs)
        return self._followed(run(), (args, kwargs))

    def _followed(self, result: Any, given: object) -> Any:
        if self._open is not None and any(each in self._open for each in _storages_in(given)):
            self._open.update(_storages_in(result))
        return result


def _storages_in(value: object) -> list[torch.UntypedStorage]:
    return [each for tensor in pytree.tensors_in(value) for each in pytree.storages_of(tensor)]
