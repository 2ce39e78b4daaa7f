"""Causal attention over a paged cache, into which it first writes the new keys and values.

A cache is its codes [pages, slots of a page, key-value heads, size], and then any scales with the
same leading axes. `slots` says where each new token goes, and a negative one is padding. Row `i`
of `block_table` lists the pages of sequence `i`, whose `lengths[i]` tokens include the new ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantcheck.reference_impl.kernels import rows
from quantcheck.reference_impl.kernels.attention import (
    LARGEST_KERNEL_HEAD,
    Extras,
    require_sequences,
    twin,
)
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.values import from_key


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    slots: Tensor,
    key_cache: Sequence[Tensor],
    value_cache: Sequence[Tensor],
    quantizer_key: str | None,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
    soft_cap: float | None,
) -> Tensor:
    """The scales are static decode factors. The result has the dtype of `key`."""
    quantizer = from_key(quantizer_key) if quantizer_key else None
    _require(query, key, value, slots, (*key_cache, *value_cache))
    require_sequences(starts, lengths, len(block_table))
    caches = (key, key_cache, key_scale), (value, value_cache, value_scale)
    extras = Extras(block_table, query_scale, window, sinks, soft_cap)
    tuning = rows.tuning_for_rows(key, quantizer, key_scale)
    is_decoded = quantizer is None or quantizer.block[1] in (0, 16)  # by the attention kernel
    if tuning and is_decoded and key.itemsize == 2 and query.shape[2] <= LARGEST_KERNEL_HEAD:
        from quantcheck.reference_impl.kernels import attention_triton, rows_triton

        for new, cache, scale in caches:
            given = rows.Rows(new.flatten(0, 1))
            rows_triton.launch(given, quantizer, scale, cache, tuning, slots.contiguous())
        output = key.new_empty(query.shape)
        arguments = query, key_cache, value_cache, starts, lengths, True, key_scale, value_scale
        attention_triton.launch(*arguments, output, None, None, 0.0, tuning, extras)
        return output
    for new, cache, scale in caches:
        _write(cache, rows.compute(rows.Rows(new.flatten(0, 1)), quantizer, scale), slots)
    keys, values = (_read(cache, block_table, quantizer, scale) for _, cache, scale in caches)
    attended = twin(query, keys, values, starts, lengths, True, None, None, extras)
    return attended.to(key.dtype).contiguous()  # as its fake says


paged_attention_op = torch.library.custom_op(
    "quantcheck::paged_attention", paged_attention, mutates_args=("key_cache", "value_cache")
)
paged_attention_op.register_fake(lambda query, key, *rest: key.new_empty(query.shape))


def _write(cache: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor) -> None:
    """With no exchange with the host: padding writes again what a real token writes."""
    real = slots >= 0
    tokens = torch.arange(len(slots), device=slots.device).where(real, real.int().argmax())
    places = slots[tokens].clamp(min=0)
    for held, given in zip(cache, new, strict=False):
        target = held.view(torch.uint8).flatten(0, 1).flatten(1)
        source = given.view(torch.uint8).view(len(slots), -1)[tokens]
        target[places] = source.where(real.any(), target[:1])


def _read(
    cache: Sequence[Tensor], table: Tensor, quantizer: Quantizer | None, scale: Tensor | None
) -> Tensor:
    """[sequences, slots, key-value heads, size], decoded."""
    data, *scales = (held.view(torch.uint8)[table].view(held.dtype) for held in cache)
    if quantizer is None or not scales:
        return (data.float() * (1.0 if scale is None else scale)).flatten(1, 2)
    matrix = QuantizedMatrix(quantizer, data.flatten(0, -2), scales[0].flatten(0, -2), scale)
    return torch.unflatten(matrix.dequantize(), 0, (len(table), -1, data.shape[3]))


def _require(
    query: Tensor, key: Tensor, value: Tensor, slots: Tensor, caches: Sequence[Tensor]
) -> None:
    if query.dim() != 3 or key.shape != value.shape or key.shape[::2] != query.shape[::2]:
        shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
        raise ValueError(f"query, key and value must be [tokens, heads, size], not {shapes}")
    if not key.shape[1] or query.shape[1] % key.shape[1]:
        raise ValueError(f"{key.shape[1]} key-value heads cannot serve {query.shape[1]} heads")
    if slots.shape != key.shape[:1]:
        raise ValueError(f"slots must hold {len(key)} integers, not {tuple(slots.shape)}")
    leading = (*caches[0].shape[:2], key.shape[1])
    if any(each.shape[:-1] != leading or not each.is_contiguous() for each in caches):
        raise ValueError(f"each tensor of the caches must be contiguous, and begin with {leading}")
