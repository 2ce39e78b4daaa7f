"""The layers that no call has shown. One that ran all the same must not look like a pass."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import passes
from quantcheck.harness.audit.casts import FORWARD
from quantcheck.harness.audit.extensions import stood_in_for
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import (
    ROOT,
    bits_of,
    expected_layers,
    has_sizes,
    joined,
    layer_name,
    linear_modules,
    matrices_of,
    stack_of,
)
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.watcher import Sightings
from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import tensors_in

_UNUSED = "no call was seen to multiply by it"
_HIDDEN = "its weight is multiplied in a way that an audit cannot follow"
_COPIED = "an extension gave a result of its width, and may hold a copy of its weight"
_BEYOND_CHANCE = 4.0  # times what a call's results differ by when it is merely repeated


def unjudged(
    context: Context,
    model: nn.Module,
    calls: Sequence[Call],
    done: Collection[str],
    seen: Sightings,
) -> Iterator[Judged]:
    expected, modules = expected_layers(model), linear_modules(model)
    stacks = set(map(stack_of, done))
    covered = {*done, *stacks, *(name.rpartition("[")[0] for name in done)}
    hidden = {layer_name(each) for each in seen.multiplied} | seen.called
    others = sorted(hidden - set(map(stack_of, expected)))
    is_a_layer = ROOT in modules and len(done) == 1 and (ROOT in done or has_sizes(model))
    left = [
        name
        for name in [*expected, *others]
        if name not in covered
        and stack_of(name) not in done
        and not is_a_layer
        and not any(owner in done for owner in itertools.accumulate(name.split("."), joined))
    ]
    ran = {name for name in left if name in hidden or stack_of(name) in hidden - stacks}
    # What is added to the activations, or looked up, changes the results too.
    no_weights = set(map(layer_name, seen.mixed)) - {n for n, m in modules.items() if has_sizes(m)}
    doubtful = [name for name in left if name not in ran and stack_of(name) not in no_weights]
    stored = _stored(model, doubtful)
    with _in_own_memory(stored.values()):
        weights = {name: _part(name, tensor.data) for name, tensor in stored.items()}
        ran.update(_Dependence(model, calls, context.device).among(weights))
    unused = {name: weight for name, weight in weights.items() if name not in ran}
    copied = set(stood_in_for(model, calls, context.device, unused, done))
    ran |= copied
    for name in left:
        wanted = context.recipes.of(name)
        yield Judged(
            name,
            FORWARD,
            notes=[_COPIED if name in copied else _HIDDEN if name in ran else _UNUSED],
            expected=wanted.name if wanted and name in ran else None,
            has_run=name in ran,
        )


def _stored(model: nn.Module, layers: Sequence[str]) -> dict[str, Tensor]:
    """Without those that another module holds too, as an embedding does its unused head's."""
    found: dict[str, Tensor] = {}
    holders = Counter[int]()
    for prefix, module in model.named_modules() if layers else ():
        matrices = {
            name: max(pytree.inner_tensors(each).values(), key=Tensor.numel)
            for name, each in matrices_of(module).items()
        }
        matrices = {n: t for n, t in matrices.items() if not (t.is_meta or t.is_quantized)}
        matrices = {n: t for n, t in matrices.items() if t.layout == torch.strided}
        holders.update({each.data_ptr() for each in matrices.values()})
        for name, tensor in sorted(matrices.items(), key=lambda each: each[1].numel()):
            found[prefix or ROOT] = found[layer_name(joined(prefix, name))] = tensor
    return {
        name: held
        for name in layers
        if (held := found.get(stack_of(name))) is not None and holders[held.data_ptr()] == 1
    }


def _part(layer: str, stored: Tensor) -> Tensor:
    stack = stack_of(layer)
    return stored if layer == stack else stored[int(layer[len(stack) + 1 : -1])]


@contextlib.contextmanager
def _in_own_memory(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Memory that torch only borrows may be a file's, another process's, or read-only."""

    def point(tensor: Tensor, at: Tensor | None = None) -> None:
        with dispatch.unwatched(), torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone() if at is None else at

    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.device.type == "cpu" and (storage.is_shared() or not storage.resizable()):
                stack.callback(point, tensor, tensor.data)
                point(tensor)
        yield


class _Dependence:
    """A compiled extension reads a weight where torch cannot see it. Only the results show that."""

    def __init__(self, model: nn.Module, calls: Sequence[Call], device: torch.device) -> None:
        self._model, self._calls, self._device = model, calls, device
        self._usual: list[Tensor] | None = None
        self._chance: float | None = None

    def among(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Those on which the results depend. Mostly there is none, which one pass shows."""
        if not weights or not self._depends_on(weights.values()):
            return []
        if len(items := list(weights.items())) == 1:
            return list(weights)
        return [name for half in (items[::2], items[1::2]) for name in self.among(dict(half))]

    def _depends_on(self, weights: Collection[Tensor]) -> bool:
        if self._usual is None:
            self._usual = self._results()
        with _flipped(weights):
            try:
                change = _distance(self._results(), self._usual)
            except Exception:  # which it did not with its own weights
                return True
        if change and self._chance is None:
            self._chance = _distance(self._results(), self._usual)
        return change > _BEYOND_CHANCE * (self._chance or 0.0)

    def _results(self) -> list[Tensor]:
        found = []
        with passes.only_forward(self._model, self._device):
            for call in self._calls:
                result = passes.called(self._model, call)
                tensors = passes.floating_tensors(result).values() or tensors_in(result)
                found += [each.detach().dequantize().nan_to_num(0.0, 0.0, 0.0) for each in tensors]
        return found


def _distance(results: Sequence[Tensor], usual: Sequence[Tensor]) -> float:
    if [each.shape for each in results] != [each.shape for each in usual]:
        return torch.inf
    return sum(float(torch.dist(a.float(), b.float())) for a, b in zip(results, usual, strict=True))


@contextlib.contextmanager
def _flipped(weights: Collection[Tensor]) -> Iterator[None]:
    """The top bit in half of each one's rows, which can be undone exactly and needs no copy."""

    def flip(weight: Tensor) -> None:
        with dispatch.unwatched(), torch.inference_mode(weight.is_inference()):
            bits = bits_of(weight)[::2]
            bits.bitwise_xor_(torch.iinfo(bits.dtype).min)

    with contextlib.ExitStack() as stack:
        for weight in weights:
            flip(weight)
            stack.callback(flip, weight)
        yield
