"""Attention over a key-value cache, for prefill and decode alike.

`query` is [tokens, heads, size], and sequence `i` has its rows `starts[i]:starts[i + 1]`. The
caches are [sequences, slots, key-value heads, size], of which `lengths[i]` slots are filled.
Under `causal`, a sequence's last query sees its last key. A query that sees no key gives zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.reference_impl.kernels.gemm import float32_product
from quantcheck.reference_impl.kernels.static import static_nvfp4
from quantcheck.reference_impl.kernels.tuning import tuning_for
from quantcheck.reference_impl.quantizers.nvfp4 import RUN

LARGEST_KERNEL_HEAD = 128


class Extras(NamedTuple):
    """What only paged attention has."""

    block_table: Tensor | None = None
    query_scale: Tensor | None = None
    window: int | None = None  # a query sees so many keys, the last of which is its own
    sinks: Tensor | None = None  # for each head, one more score, which has no value
    soft_cap: float | None = None


_PLAIN = Extras()


def attention(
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
    output_block_scale: Tensor | None,  # torch 2.11 allows a mutated argument no default
) -> None:
    """The scales are decode factors. An FP8 output saturates at `output_max`, or its format's.

    With an `output_block_scale` to fill, [tokens, heads, size / 16], the output is packed NVFP4.
    The result is rounded to the queries' dtype first, so fusing a quantiser changes no bit.
    """
    require_shapes(query, keys, values, starts, lengths)
    _require_output(query, output, output_block_scale)
    scaled = {
        "key": (keys, key_scale),
        "value": (values, value_scale),
        "output": (output, output_scale),
    }
    for name, (tensor, scale) in scaled.items():
        _require_scale(name, tensor, scale, query.dtype)
    rounded = output if output_block_scale is None else output_block_scale
    top = output_max or torch.finfo(rounded.dtype).max
    arguments = starts, lengths, causal, key_scale, value_scale
    tuning = tuning_for(query, query.dtype, keys.dtype, values.dtype, rounded.dtype)
    if tuning is not None and query.shape[2] <= LARGEST_KERNEL_HEAD:
        from quantcheck.reference_impl.kernels.attention_triton import launch

        written = output, output_scale, output_block_scale, top
        launch(query, [keys], [values], *arguments, *written, tuning, _PLAIN)
        return
    result = twin(query, keys, values, *arguments).to(query.dtype)
    if output_scale is None:
        output.copy_(result)
    elif output_block_scale is None:
        output.copy_((result.float() * output_scale.reciprocal()).clamp(-top, top))
    else:
        data, scales = static_nvfp4(result.flatten(1), output_scale)
        output.copy_(data.view(output.shape))
        output_block_scale.copy_(scales.view(output_block_scale.shape))


attention_op = torch.library.custom_op(
    "quantcheck::attention", attention, mutates_args=("output", "output_block_scale")
)


def twin(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    causal: bool,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    extras: Extras = _PLAIN,
) -> Tensor:
    """In float32. Every query meets every sequence's cache, and keeps its own result."""
    tokens, heads, size = query.shape
    slots, key_heads = keys.shape[1:3]
    token = torch.arange(tokens, device=query.device)[:, None]
    slot = torch.arange(slots, device=query.device)
    # [key-value heads, queries of each, tokens, size]
    gain = size**-0.5 * (1.0 if extras.query_scale is None else extras.query_scale)
    grouped = (query.float() * gain).unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)
    output = torch.zeros_like(grouped)
    for index, length in enumerate(lengths):
        filled, stop = slot < length, starts[index + 1]
        if extras.window:  # the pages that no query sees may have been freed
            filled = filled & (length - slot < stop - starts[index] + extras.window)
        key, value = (
            _filled(cache[index], scale, filled)
            for cache, scale in ((keys, key_scale), (values, value_scale))
        )
        visible = filled & (token >= starts[index]) & (token < stop)
        if causal:
            visible = visible & (length - slot >= stop - token)
        if extras.window:
            visible = visible & (length - slot < stop - token + extras.window)
        weights = _weights(float32_product(grouped, key), visible, extras)
        attended = float32_product(weights, value.mT)
        output = torch.where(visible.any(dim=1, keepdim=True), attended, output)
    return output.permute(2, 0, 1, 3).reshape(tokens, heads, size)


def _weights(scores: Tensor, visible: Tensor, extras: Extras) -> Tensor:
    if extras.soft_cap:
        scores = extras.soft_cap * (scores / extras.soft_cap).tanh()
    scores = scores.masked_fill_(~visible, -torch.inf)
    if extras.sinks is None:
        return scores.softmax(dim=-1)
    sinks = extras.sinks.float().view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


def _filled(cache: Tensor, scale: Tensor | None, filled: Tensor) -> Tensor:
    """[key-value heads, 1, slots, size]. Unfilled slots may hold anything, NaN included."""
    decoded = cache.float() if scale is None else cache.float() * scale
    return torch.where(filled[:, None, None], decoded, 0.0).transpose(0, 1)[:, None]


def require_shapes(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor
) -> None:
    if query.dim() != 3:
        raise ValueError(f"query must be [tokens, heads, size], not {tuple(query.shape)}")
    if keys.dim() != 4 or values.shape != keys.shape or keys.shape[3] != query.shape[2]:
        raise ValueError(
            f"the caches must both be [sequences, slots, heads, {query.shape[2]}], not "
            f"{tuple(keys.shape)} and {tuple(values.shape)}"
        )
    if not keys.shape[2] or query.shape[1] % keys.shape[2]:
        raise ValueError(f"{keys.shape[2]} key-value heads cannot serve {query.shape[1]} heads")
    require_sequences(starts, lengths, len(keys))


def require_sequences(starts: Tensor, lengths: Tensor, count: int) -> None:
    for name, vector, size in (("starts", starts, count + 1), ("lengths", lengths, count)):
        if vector.shape != (size,) or vector.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{name} must hold {size} integers, not {vector.dtype} {tuple(vector.shape)}"
            )


def _require_output(query: Tensor, output: Tensor, block_scale: Tensor | None) -> None:
    *rows, size = query.shape
    wanted = {"output": (output, size, output.dtype)}
    if block_scale is not None:
        if size % RUN:
            raise ValueError(f"an NVFP4 output needs a head size in blocks of {RUN}, not {size}")
        wanted = {
            "output": (output, size // 2, torch.uint8),
            "output_block_scale": (block_scale, size // RUN, torch.float8_e4m3fn),
        }
    for name, (tensor, width, dtype) in wanted.items():
        if (tensor.shape, tensor.dtype) != ((*rows, width), dtype):
            raise ValueError(
                f"{name} must be {dtype} {(*rows, width)}, not {tensor.dtype} {tuple(tensor.shape)}"
            )


def _require_scale(name: str, tensor: Tensor, scale: Tensor | None, dtype: torch.dtype) -> None:
    if scale is None and tensor.dtype != dtype:
        raise ValueError(f"the {name} is {tensor.dtype} and not {dtype}, so it needs {name}_scale")
    if scale is not None and (scale.numel(), scale.dtype, tensor.itemsize) != (1, torch.float32, 1):
        raise ValueError(f"{name}_scale must be one float32 value, beside an FP8 {name}")
