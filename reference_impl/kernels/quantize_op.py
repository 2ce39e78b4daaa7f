"""Quantisation as custom ops, so that a compiler cannot change its arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impl.kernels.quantize import quantize
from reference_impl.quantizers.base import QuantizedMatrix, Quantizer, tensors_of
from reference_impl.values import from_key


def _quantizer(recipe_key: str, role: str) -> Quantizer:
    quantizer: Quantizer = getattr(from_key(recipe_key).constants, role)
    return quantizer


@torch.library.custom_op(
    "quantcheck::quantize", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def quantize_op(matrix: Tensor, recipe_key: str, role: str, columnwise: bool) -> list[Tensor]:
    """The tensors of a `QuantizedMatrix`, under a stateless recipe."""
    quantizer = _quantizer(recipe_key, role)
    return tensors_of(quantize(quantizer, matrix, rowwise=not columnwise, columnwise=columnwise))


@quantize_op.register_fake
def _quantize_fake(matrix: Tensor, recipe_key: str, role: str, columnwise: bool) -> list[Tensor]:
    rows, columns = matrix.t().shape if columnwise else matrix.shape
    return _quantizer(recipe_key, role).empty(rows, columns, matrix.device).tensors()


def quantized_copies(quantizer: Quantizer, matrix: Tensor, *, columnwise: bool) -> list[Tensor]:
    """The tensors of `quantize`, through an op where the quantiser is a value."""
    if quantizer.key is None:
        return tensors_of(quantize(quantizer, matrix.detach(), columnwise=columnwise))
    tensors: list[Tensor] = _copies_op(matrix.detach(), quantizer.key, columnwise)
    return tensors


@torch.library.custom_op("quantcheck::quantized_copies", mutates_args=())
def _copies_op(matrix: Tensor, quantizer_key: str, columnwise: bool) -> list[Tensor]:
    return tensors_of(quantize(from_key(quantizer_key), matrix, columnwise=columnwise))


@_copies_op.register_fake
def _copies_fake(matrix: Tensor, quantizer_key: str, columnwise: bool) -> list[Tensor]:
    shapes = [matrix.shape, matrix.t().shape][: 1 + columnwise]
    return tensors_of([from_key(quantizer_key).empty(*shape, matrix.device) for shape in shapes])


def dequantized(matrix: QuantizedMatrix, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if matrix.quantizer.key is None:
        return matrix.dequantize().to(dtype).reshape(shape)
    values: Tensor = _dequantize_op(matrix.tensors(), matrix.quantizer.key, shape, dtype)
    return values


@torch.library.custom_op("quantcheck::dequantize", mutates_args=())
def _dequantize_op(
    tensors: Sequence[Tensor], quantizer_key: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    matrix: QuantizedMatrix = from_key(quantizer_key).assemble(iter(tensors))
    return matrix.dequantize().to(dtype).contiguous().view(shape).detach()


@_dequantize_op.register_fake
def _dequantize_fake(
    tensors: Sequence[Tensor], quantizer_key: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)
