"""The quantisers that a module owns because they have state, and that state in a `state_dict`."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from reference_impl.autocast import delayed_region
from reference_impl.compat import at_a_fixed_address
from reference_impl.quantizers.base import Quantizer
from reference_impl.quantizers.delayed import DelayedQuantizer
from reference_impl.recipes import Recipe
from reference_impl.settings import settings
from reference_impl.tensor import QuantizedTensor

FORMAT_VERSION = 1


class ScalingState:
    """Quantisers by name, such as "fc1_input", all from one recipe. Another recipe starts anew."""

    def __init__(self) -> None:
        self.recipe: Recipe | None = None  # None while the state is empty, or only loaded
        self.quantizers: dict[str, Quantizer] = {}
        self._loaded: dict[str, DelayedQuantizer] = {}

    def adopt(self, recipe: Recipe) -> bool:
        """Returns whether this replaced the quantisers of another recipe."""
        changed = self.recipe is not None and recipe is not self.recipe and recipe != self.recipe
        if changed:
            self.quantizers, self._loaded = {}, {}
        self.recipe = recipe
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
        return quantizer

    def delayed(self) -> dict[str, DelayedQuantizer]:
        live = {name: q for name, q in self.quantizers.items() if isinstance(q, DelayedQuantizer)}
        return self._loaded | live

    def save(self, weights: Mapping[str, QuantizedTensor]) -> dict[str, Tensor]:
        """Plain tensors only, so that any loader reads them. Empty if there is no state."""
        state = {}
        for name, quantizer in self.delayed().items():
            state[f"{name}.scale"] = quantizer.scale
            state[f"{name}.amax_history"] = quantizer.amax_history
        for name, weight in weights.items():
            state[f"{name}.quantizer"] = _description(weight.quantizer)
            state |= {f"{name}.stored{i}": tensor for i, tensor in enumerate(weight.tensors())}
        return {"version": torch.tensor(FORMAT_VERSION), **state} if state else {}

    def load(self, state: Mapping[str, Tensor], weights: Mapping[str, QuantizedTensor]) -> None:
        """Copies in place where it can. A weight stored under another recipe is left alone."""
        version = int(state["version"]) if "version" in state else None
        if version != FORMAT_VERSION:
            raise ValueError(f"the scaling state has format {version}, not {FORMAT_VERSION}")
        for name, weight in weights.items():
            stored_by = state.get(f"{name}.quantizer")
            if stored_by is not None and stored_by.cpu().equal(_description(weight.quantizer)):
                weight.overwrite([state[f"{name}.stored{i}"] for i in range(len(weight.tensors()))])
        for name in (key.removesuffix(".scale") for key in state if key.endswith(".scale")):
            scale, history = (state[f"{name}.{part}"].clone() for part in ("scale", "amax_history"))
            loaded, live = DelayedQuantizer(scale=scale, amax_history=history), self.quantizers
            if isinstance(quantizer := live.get(name), DelayedQuantizer):
                _copy_state(loaded, quantizer)
            else:
                self._loaded[name] = loaded


def for_this_call(quantizer: Quantizer, *, backward: bool) -> Quantizer:
    """Enrol a delayed quantiser for the step's update, or swap it for a checkpoint's record."""
    if not isinstance(quantizer, DelayedQuantizer):
        return quantizer
    if settings.replayed_scales is not None:
        return settings.replayed_scales.get(id(quantizer), quantizer)
    delayed_region().join(quantizer, backward=backward)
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


def _description(quantizer: Quantizer) -> Tensor:
    text = quantizer.key or f"{type(quantizer).__name__} {getattr(quantizer, 'format', '')}"
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
