"""Attention over a key-value cache, for prefill and decode alike.

`query` is [tokens, heads, size], and sequence `i` has its rows `starts[i]:starts[i + 1]`. The
caches are [sequences, slots, key-value heads, size], of which `lengths[i]` slots are filled.
Under `causal`, a sequence's last query sees its last key. A query that sees no key gives zeros.
"""

import torch
from torch import Tensor

from reference_impl.kernels.gemm import float32_product
from reference_impl.kernels.tuning import tuning_for

_LARGEST_KERNEL_HEAD = 128


@torch.library.custom_op("quantcheck::attention", mutates_args=("output",))
def attention_op(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    output: Tensor,
    causal: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    output_scale: Tensor | None,
    output_max: float | None,
) -> None:
    """The scales are decode factors. An FP8 output saturates at `output_max`, or its format's."""
    _require_shapes(query, keys, values, starts, lengths, output)
    scaled = {
        "key": (keys, key_scale),
        "value": (values, value_scale),
        "output": (output, output_scale),
    }
    for name, (tensor, scale) in scaled.items():
        _require_scale(name, tensor, scale, query.dtype)
    top = output_max or torch.finfo(output.dtype).max
    arguments = query, keys, values, starts, lengths, causal, key_scale, value_scale
    tuning = tuning_for(query, query.dtype, keys.dtype, values.dtype, output.dtype)
    if tuning is not None and query.shape[2] <= _LARGEST_KERNEL_HEAD:
        from reference_impl.kernels.attention_triton import launch

        launch(*arguments, output, output_scale, top, tuning)
    elif output_scale is None:
        output.copy_(twin(*arguments))
    else:
        output.copy_((twin(*arguments) * output_scale.reciprocal()).clamp(-top, top))


def twin(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    causal: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> Tensor:
    """In float32. Every query meets every sequence's cache, and keeps its own result."""
    tokens, heads, size = query.shape
    slots, key_heads = keys.shape[1:3]
    token = torch.arange(tokens, device=query.device)[:, None]
    slot = torch.arange(slots, device=query.device)
    # [key-value heads, queries of each, tokens, size]
    grouped = (query.float() * size**-0.5).unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)
    output = torch.zeros_like(grouped)
    for index, length in enumerate(lengths):
        filled, stop = slot < length, starts[index + 1]
        key, value = (
            _filled(cache[index], scale, filled)
            for cache, scale in ((keys, key_scale), (values, value_scale))
        )
        visible = filled & (token >= starts[index]) & (token < stop)
        if causal:
            visible = visible & (length - slot >= stop - token)
        weights = float32_product(grouped, key).masked_fill_(~visible, -torch.inf).softmax(dim=-1)
        attended = float32_product(weights, value.mT)
        output = torch.where(visible.any(dim=1, keepdim=True), attended, output)
    return output.permute(2, 0, 1, 3).reshape(tokens, heads, size)


def _filled(cache: Tensor, scale: Tensor | None, filled: Tensor) -> Tensor:
    """[key-value heads, 1, slots, size]. Unfilled slots may hold anything, NaN included."""
    decoded = cache.float() if scale is None else cache.float() * scale
    return torch.where(filled[:, None, None], decoded, 0.0).transpose(0, 1)[:, None]


def _require_shapes(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, output: Tensor
) -> None:
    if query.dim() != 3 or output.shape != query.shape:
        raise ValueError(
            f"query and output must both be [tokens, heads, size], not {tuple(query.shape)} "
            f"and {tuple(output.shape)}"
        )
    if keys.dim() != 4 or values.shape != keys.shape or keys.shape[3] != query.shape[2]:
        raise ValueError(
            f"the caches must both be [sequences, slots, heads, {query.shape[2]}], not "
            f"{tuple(keys.shape)} and {tuple(values.shape)}"
        )
    if not keys.shape[2] or query.shape[1] % keys.shape[2]:
        raise ValueError(f"{keys.shape[2]} key-value heads cannot serve {query.shape[1]} heads")
    for name, vector, size in (("starts", starts, len(keys) + 1), ("lengths", lengths, len(keys))):
        if vector.shape != (size,) or vector.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{name} must hold {size} integers, not {vector.dtype} {tuple(vector.shape)}"
            )


def _require_scale(name: str, tensor: Tensor, scale: Tensor | None, dtype: torch.dtype) -> None:
    if scale is None and tensor.dtype != dtype:
        raise ValueError(f"the {name} is {tensor.dtype} and not {dtype}, so it needs {name}_scale")
    if scale is not None and (scale.numel(), scale.dtype, tensor.itemsize) != (1, torch.float32, 1):
        raise ValueError(f"{name}_scale must be one float32 value, beside an FP8 {name}")
