"""Quantised weights that are kept from the first microbatch of a step to its last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impl.quantize_op import quantized_copies
from reference_impl.quantizers.base import QuantizedMatrix, Quantizer


class WeightCache:
    """An entry is allocated once and then overwritten, so a CUDA graph can hold its address."""

    def __init__(self) -> None:
        self.tensors: dict[str, list[Tensor]] = {}
        self.tags: dict[str, str] = {}

    def copies(
        self, name: str, weight: Tensor, quantizer: Quantizer, recipe_key: str | None, refresh: bool
    ) -> list[QuantizedMatrix]:
        """Both copies of `weight`: as they were last stored, unless `refresh` or none match."""
        tag = f"{recipe_key} {quantizer.key} {weight.dtype} {weight.device}"
        matches = name in self.tags and self.tags[name] == tag
        if matches and not refresh:
            return quantizer.assemble_copies(self.tensors[name])
        fresh = quantized_copies(quantizer, weight, columnwise=True)
        if matches:
            for held, new in zip(self.tensors[name], fresh, strict=True):
                held.copy_(new)
        else:
            self.tensors[name], self.tags[name] = _lasting_copies(fresh), tag
        # Backward saves these and not the entry, which the next refresh overwrites.
        return quantizer.assemble_copies(fresh)

    def forget(self, name: str) -> None:
        if name in self.tags:
            del self.tags[name], self.tensors[name]


# The tag keeps this allocation out of a CUDA graph's pool, whose memory the next replay reuses.
@torch.library.custom_op(
    "quantcheck::lasting_copies", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _lasting_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):  # what evaluation stores must be usable in training
        return [tensor.clone() for tensor in tensors]


@_lasting_copies.register_fake
def _lasting_copies_fake(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]
