"""The quantisers that a module owns because they have state, and that state in a `state_dict`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from quantcheck.reference_impl.autocast import Member, delayed_region
from quantcheck.reference_impl.compat import at_a_fixed_address
from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer
from quantcheck.reference_impl.recipes import Quantizers, Recipe
from quantcheck.reference_impl.settings import settings


class ScalingState:
    """Quantisers by name, such as "fc1_input", all from one recipe. Another recipe starts anew."""

    def __init__(self) -> None:
        self.recipe: Recipe | None = None  # None while the state is empty, or only loaded
        self.quantizers: dict[str, Quantizer] = {}
        self._loaded: dict[str, DelayedQuantizer] = {}
        self._unused: set[str] = set()  # loaded since the last call
        self._members: dict[str, Member] = {}  # by GEMM

    def adopt(self, recipe: Recipe) -> bool:
        """Returns whether this replaced the quantisers of another recipe."""
        changed = self.recipe is not None and recipe is not self.recipe and recipe != self.recipe
        if changed:
            # What has just been loaded is meant for the recipe of the next call.
            self._loaded = {name: q for name, q in self.delayed().items() if name in self._unused}
            self.quantizers = {}
        self.recipe = recipe
        self._unused.clear()
        return changed

    def quantizer(self, name: str, role: str, device: torch.device) -> Quantizer:
        assert self.recipe is not None
        quantizer = self.quantizers.get(name)
        if quantizer is None:
            quantizer = getattr(self.recipe.quantizers(device), role)
            if isinstance(quantizer, DelayedQuantizer) and name in self._loaded:
                _copy_state(self._loaded[name], quantizer)
                del self._loaded[name]
        if isinstance(quantizer, DelayedQuantizer) and quantizer.scale.device != device:
            quantizer = _moved(quantizer, device)
        self.quantizers[name] = quantizer
        if role == "weight" and name not in self._members:
            self._members[name] = Member()
        return quantizer

    def holds(self, names: Collection[str], recipe: Recipe, device: torch.device) -> bool:
        if self.recipe is None or self.recipe.key != recipe.key:
            return False
        found = [self.quantizers.get(name) for name in names]
        return all(isinstance(q, DelayedQuantizer) and q.scale.device == device for q in found)

    def linked(self, names: str, group: str) -> Quantizers:
        """For a compiled call: one GEMM's delayed quantisers, as the tensors that they hold."""
        own: list[Any] = [self.quantizers[names.format(role)] for role in Quantizers._fields]
        self._members[names.format("weight")].join(own[:2], group)
        inp, weight, grad_output = own
        return Quantizers(
            inp.link(group), weight.link(group), grad_output.link(group, True, ends=True)
        )

    def delayed(self) -> dict[str, DelayedQuantizer]:
        live = {name: q for name, q in self.quantizers.items() if isinstance(q, DelayedQuantizer)}
        return self._loaded | live

    def save(self) -> dict[str, Tensor]:
        state = {}
        for name, quantizer in self.delayed().items():
            state[f"{name}.scale"] = quantizer.scale
            state[f"{name}.amax_history"] = quantizer.amax_history
        return state

    def make_room(self, lengths: Mapping[str, int]) -> None:
        """Add the histories that are missing, for a loader to fill in place."""
        for name in sorted(lengths.keys() - self.delayed().keys()):
            scale = torch.ones(1, 1, dtype=torch.float32, device="cpu")
            history = scale.new_zeros(lengths[name])
            self._loaded[name] = DelayedQuantizer(scale=scale, amax_history=history)
        self._unused.update(lengths)

    def reset(self, keep: Collection[str]) -> None:
        """Back to scale 1 and no history, in place."""
        for name, quantizer in self.delayed().items():
            if name not in keep and self._loaded.pop(name, None) is None:
                quantizer.scale.fill_(1)
                quantizer.amax_history.zero_()
        self._unused.intersection_update(keep)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Copies in place where it can, and otherwise keeps the given tensors."""
        for name in (key.removesuffix(".scale") for key in state if key.endswith(".scale")):
            scale, history = state[f"{name}.scale"], state[f"{name}.amax_history"]
            loaded, live = DelayedQuantizer(scale=scale, amax_history=history), self.quantizers
            if isinstance(quantizer := live.get(name), DelayedQuantizer):
                _copy_state(loaded, quantizer)
            else:
                self._loaded[name] = loaded
            self._unused.add(name)


def for_this_call(quantizer: Quantizer, backward: bool, group: str) -> Quantizer:
    """Enrol a delayed quantiser for the step's update, or swap it for a checkpoint's record."""
    if not isinstance(quantizer, DelayedQuantizer):
        return quantizer
    if settings.replayed_scales is not None:
        return settings.replayed_scales.get(id(quantizer), quantizer)
    delayed_region().join(quantizer, group, backward=backward)
    if not backward:
        for scales in settings.recorded_scales:
            scales[id(quantizer)] = frozen(quantizer)
    return quantizer


def frozen(quantizer: Quantizer) -> Quantizer:
    """Casts with the present scale for good, and records its amaxes where nobody reads them."""
    if not isinstance(quantizer, DelayedQuantizer):
        return quantizer
    scale = quantizer.scale.clone()
    return dataclasses.replace(quantizer, scale=scale, amax_history=scale.new_zeros(1))


def _copy_state(source: DelayedQuantizer, target: DelayedQuantizer) -> None:
    found, expected = len(source.amax_history), len(target.amax_history)
    if found != expected:
        raise ValueError(f"the loaded amax_history_len is {found}, but the recipe's is {expected}")
    target.scale.copy_(source.scale)
    target.amax_history.copy_(source.amax_history)


@torch.inference_mode(False)
def _moved(quantizer: DelayedQuantizer, device: torch.device) -> DelayedQuantizer:
    scale, history = quantizer.scale, quantizer.amax_history
    if scale.is_meta:
        scale, history = (
            torch.ones_like(scale, device=device),
            torch.zeros_like(history, device=device),
        )
    scale, history = (at_a_fixed_address(tensor.to(device)) for tensor in (scale, history))
    return dataclasses.replace(quantizer, scale=scale, amax_history=history)
