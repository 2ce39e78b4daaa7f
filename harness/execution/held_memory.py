"""How much of the device's memory a forward pass holds for its backward pass."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.instance import Instance
from quantcheck.harness.ops.samples import Inputs


def held_bytes(instance: Instance, inputs: Inputs) -> int:
    """Wherever it is kept, since a library need not use `save_for_backward`."""
    instance.step(instance.stage(inputs))  # which fills its caches
    staged, watcher = instance.stage(inputs), _Allocations(instance.case.device)
    with watcher:
        outputs = instance.forward(staged)
    gc.collect()
    held = sum(storage.nbytes() for storage in watcher.storages)
    instance.backward(staged, outputs)
    return held


class _Allocations(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        return self._noted(operator(*args, **kwargs), (args, kwargs))

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        return self._noted(run(), (args, kwargs))

    def _noted(self, result: Any, given: object) -> Any:
        made = _storages_in(result) - _storages_in(given)
        self.storages.update(each for each in made if each.device.type == self.device.type)
        return result


def _storages_in(value: object) -> set[torch.UntypedStorage]:
    return {each for tensor in pytree.tensors_in(value) for each in pytree.storages_of(tensor)}
