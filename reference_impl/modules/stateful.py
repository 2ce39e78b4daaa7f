"""A module's scales, histories and quantised weights, as torch saves and loads them."""

from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from quantcheck.reference_impl.modules import resuming, saving
from quantcheck.reference_impl.modules.scaling import ScalingState
from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.recipes import Quantizers
from quantcheck.reference_impl.tensor import (
    QuantizedTensor,
    quantized_parameter,
)


class StatefulModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._gemms: list[str] = []
        self._share = ""  # what its keys in a `state_dict` begin with
        self._scaling = ScalingState()

    def amax_histories(self) -> dict[str, Tensor]:
        """Element 0 is the running step's amax, and the last is the latest finished step's."""
        return {name: q.amax_history for name, q in self._scaling.delayed().items()}

    @property
    def scaling_state(self) -> SimpleNamespace:
        """torch's `get_model_state_dict` follows each key of a `state_dict` as attributes."""
        return saving.as_attributes(self._saved_state())

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """torch's `set_model_state_dict` puts a wrapper's prefix only on the keys that it finds so.

        They are not real buffers, which `to` would round and DDP would overwrite with rank 0's.
        """
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            for key, tensor in self._saved_state().items():
                yield f"{prefix}.{key}" if prefix else key, tensor

    def make_room(self, lengths: Mapping[str, int]) -> dict[str, Tensor]:
        """The `scaling_state.*` to load into, with a history of each of these names."""
        self._scaling.make_room(lengths)
        return self._saved_state()

    def hold_a_share(self, rank: int, ranks: int) -> None:
        """`torch.distributed.checkpoint` keeps only one rank's tensor of each key."""
        self._share = f"rank{rank}of{ranks}."
        vars(self)[self._share[:-1]] = self  # `get_model_state_dict` follows a key as attributes

    def _named_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None}

    def _quantized_weights(self) -> dict[str, QuantizedTensor]:
        return {n: t for n, t in self._named_tensors().items() if isinstance(t, QuantizedTensor)}

    def _saved_state(self) -> dict[str, Tensor]:
        return saving.saved_state(self._scaling, self._quantized_weights())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        prefix += self._share
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weights = self._quantized_weights()
        if not keep_vars:  # the values, which any module can load; the bits are in the state
            destination.update({prefix + n: w.detach().dequantize() for n, w in weights.items()})
            resuming.register(self, self._named_tensors(), destination, prefix)
        destination.update({prefix + key: tensor for key, tensor in self._saved_state().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        resuming.complete(self._named_tensors(), state_dict, own := prefix + self._share)
        for key in [key for key in state_dict if self._share and key.startswith(own)]:
            state_dict[prefix + key.removeprefix(own)] = state_dict.pop(key)
        state = saving.take_state(state_dict, prefix)
        quantizers = {name: weight.quantizer for name, weight in self._quantized_weights().items()}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        loaded = {
            name: values
            for name, parameter in self._named_tensors().items()
            if isinstance(values := state_dict.get(prefix + name), Tensor)
            and values.shape == parameter.shape
        }
        for name, quantizer in quantizers.items():
            self._quantize_if_assigned(name, quantizer)
        self._reset_scaling(loaded)
        self._scaling.load(state)
        for name, weight in self._quantized_weights().items():
            if name in loaded:
                saving.restore_weight(name, weight, loaded[name], state)

    def _quantize_if_assigned(self, name: str, quantizer: Quantizer) -> None:
        """Loading with `assign=True` puts the plain values in a quantised weight's place."""
        plain = getattr(self, name)
        if not isinstance(plain, QuantizedTensor):
            if self._scaling.quantizers.get(name) is quantizer:
                quantizer = self._scaling.quantizer(name, "weight", plain.device)
            weight = quantized_parameter(quantizer, plain.detach(), keep_values=False)
            setattr(self, name, weight.requires_grad_(plain.requires_grad))

    def _reset_scaling(self, loaded: Collection[str]) -> None:
        """A GEMM's histories do not outlive its weight. "weight" may hold those of all experts."""
        untouched = [n for n in self._gemms if {n.format("weight"), "weight"}.isdisjoint(loaded)]
        if untouched != self._gemms:
            self._scaling.reset(
                keep=[names.format(r) for names in untouched for r in Quantizers._fields]
            )
