"""The extension's casts to and from FP8 with one scale for each tensor, as on Hopper."""

import enum
import importlib
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

DType = enum.IntEnum(
    "DType",
    {
        "kByte": 0,
        "kInt32": 2,
        "kFloat32": 4,
        "kFloat16": 5,
        "kBFloat16": 6,
        "kFloat8E4M3": 7,
        "kFloat8E5M2": 8,
        "kFloat8E8M0": 9,
        "kFloat4E2M1": 10,
        "kFloat8UE5M3": 11,
    },
)
_IN_TORCH = MappingProxyType(
    {
        "kFloat32": torch.float32,
        "kFloat16": torch.float16,
        "kBFloat16": torch.bfloat16,
        "kFloat8E4M3": torch.float8_e4m3fn,
        "kFloat8E5M2": torch.float8_e5m2,
    }
)


def torch_dtype(dtype: Any) -> torch.dtype:
    return _IN_TORCH[dtype.name]


def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: Any, pin_memory: bool = False
) -> Any:
    library = importlib.import_module("transformer_engine.pytorch")
    if not isinstance(quantizer, library.Float8Quantizer | library.Float8CurrentScalingQuantizer):
        raise NotImplementedError(f"the stand-in has no cast for {type(quantizer).__name__}")

    def codes(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=torch.uint8, device=device)

    parts = {
        "data": codes(*shape) if quantizer.rowwise_usage else None,
        "data_transpose": codes(shape[-1], *shape[:-1]) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": torch.empty(1, dtype=torch.float32, device=device),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return library.Float8TensorStorage(**parts, fake_dtype=dtype)
    return library.Float8Tensor(shape=shape, dtype=dtype, device=device, **parts)


@torch.no_grad()
def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    if quantizer is None:
        return tensor
    if noop is not None or getattr(quantizer, "with_amax_reduction", False):
        raise NotImplementedError("the stand-in neither skips a cast nor reduces an amax")
    if output is None:
        output = create_empty_quantized_tensor(quantizer, tensor.shape, tensor.dtype, tensor.device)
    values, dtype = tensor.float(), torch_dtype(quantizer.dtype)
    largest = torch.finfo(dtype).max
    scale = _scale(quantizer, _amax(values), largest)
    codes = (values * scale).clamp(-largest, largest).to(dtype).view(torch.uint8)
    output._data = _stored(output._data, codes, quantizer.rowwise_usage)
    output._transpose = _stored(output._transpose, codes.movedim(-1, 0), quantizer.columnwise_usage)
    output._transpose_invalid = not quantizer.columnwise_usage
    output._scale_inv.copy_(scale.reciprocal())
    return output


def _stored(buffer: Tensor | None, codes: Tensor, wanted: bool) -> Tensor | None:
    """A buffer that exists is written in place, as a cached weight relies on."""
    if not wanted:
        return None
    return (codes.new_empty(codes.shape) if buffer is None else buffer).copy_(codes)


def _amax(values: Tensor) -> Tensor:
    """It passes over NaN, as CUDA's `fmaxf` does."""
    sizes = values.abs().nan_to_num(0.0, torch.inf)
    return sizes.max() if sizes.numel() else sizes.new_zeros(())


def _scale(quantizer: Any, amax: Tensor, largest: float) -> Tensor:
    if hasattr(quantizer, "amax"):  # delayed scaling records it for a later step
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
        held: Tensor = quantizer.scale.reshape(())
        return held
    if quantizer.force_pow_2_scales:
        raise NotImplementedError("the stand-in has no scales that are powers of two")
    return _scale_for(amax.clamp(min=quantizer.amax_epsilon), largest, torch.ones_like(amax))


def _scale_for(amax: Tensor, largest: float, otherwise: Tensor) -> Tensor:
    scale = (torch.full_like(amax, largest) / amax).clamp(max=torch.finfo(torch.float32).max)
    return torch.where(amax.isfinite() & (amax > 0), scale, otherwise)


def decoded(tensor: Any, codes: Tensor) -> Tensor:
    """Either copy's codes as float32, not yet scaled."""
    return codes.view(torch_dtype(tensor._fp8_dtype)).float()


@torch.no_grad()
def dequantize(tensor: Any, dtype: Any) -> Tensor:
    values: Tensor = decoded(tensor, tensor._data) * tensor._scale_inv
    return values.to(torch_dtype(dtype))


def fp8_transpose(data: Tensor, dtype: Any, *, out: Tensor | None) -> Tensor | None:
    return _stored(out, data.movedim(-1, 0), wanted=True)


def split_quantize(
    tensor: Tensor, splits: Sequence[int], quantizers: Sequence[Any], **allocation: bool
) -> list[Any]:
    return [quantize(*each) for each in zip(tensor.split(list(splits)), quantizers, strict=True)]


def column_sums(values: Tensor) -> Tensor:
    return values.float().flatten(0, -2).sum(0)


@torch.no_grad()
def bgrad_quantize(grad: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    return column_sums(grad).to(grad.dtype), quantize(grad, quantizer)


@torch.no_grad()
def fused_amax_and_scale_update_after_reduction(
    reduced: Tensor,
    histories: Sequence[Tensor],
    scales: Sequence[Tensor],
    algorithm: str,
    dtype: Any,
    margin: float,
) -> None:
    """Row 0 of a history gathers this step's amaxes. A column that got none stays as it is."""
    largest = torch.finfo(torch_dtype(dtype)).max / 2**margin
    newest = reduced.split([len(scale) for scale in scales])
    for history, scale, amax in zip(histories, scales, newest, strict=True):
        amax = torch.where(amax != 0, amax, history[0])
        window = torch.cat([history[1:], amax[None]])
        chosen = {"max": window.amax(0), "most_recent": amax}[algorithm]
        scale.copy_(_scale_for(chosen * (amax != 0), largest, scale))
        window[0] = 0
        history.copy_(torch.where(amax != 0, window, history))


FUNCTIONS = MappingProxyType(
    {
        function.__name__: function
        for function in (
            *(create_empty_quantized_tensor, quantize, dequantize, fp8_transpose, split_quantize),
            *(bgrad_quantize, fused_amax_and_scale_update_after_reduction),
        )
    }
)
