"""A linear layer in NVFP4, whose casts and GEMMs are nodes that a traced step can see.

torchao's own needs Blackwell's kernels, and has no emulation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.reference_impl.gemm import microscaled
from quantcheck.reference_impl.kernels.gemm import float32_product
from quantcheck.reference_impl.kernels.quantize_op import dequantized, quantized_copies
from quantcheck.reference_impl.passes.training.provenance import Quantization
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.quantizers.nvfp4 import RUN
from quantcheck.reference_impl.recipes import NVFP4BlockScaling


class NVFP4Linear(nn.Module):
    def __init__(self, plain: nn.Linear, recipe: NVFP4BlockScaling, *, emulate: bool) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self.quantizers = recipe.quantizers(plain.weight.device)
        self.quantization = Quantization("nvfp4_linear", emulate, bits=4)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if any(size % RUN for size in (*rows.shape, *self.weight.shape)):
            shapes = f"{tuple(rows.shape)} and {tuple(self.weight.shape)}"
            raise ValueError(f"NVFP4 needs whole blocks of {RUN}, which {shapes} lack")
        product: Tensor = _Product.apply(rows, self.weight, self)
        product = product.view(*x.shape[:-1], len(self.weight))
        return product if self.bias is None else product + self.bias

    def multiply(self, a: QuantizedMatrix, b: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
        if self.quantization.emulated:
            return float32_product(_decoded(a), _decoded(b)).to(dtype)
        return microscaled(a, b, dtype).to(dtype)


class _Product(torch.autograd.Function):
    """It saves only the column-wise copies that its gradients need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: NVFP4Linear) -> Tensor:
        for_input, for_weight, _ = ctx.needs_input_grad
        x_rows, x_columns = _copies(layer.quantizers.input, x, True, for_weight)
        weight_rows, weight_columns = _copies(layer.quantizers.weight, weight, True, for_input)
        ctx.layer, ctx.dtypes = layer, (x.dtype, weight.dtype)
        saved = (copy.tensors() for copy in (weight_columns, x_columns) if copy is not None)
        ctx.save_for_backward(*(tensor for tensors in saved for tensor in tensors))
        assert x_rows is not None
        assert weight_rows is not None
        return layer.multiply(x_rows, weight_rows, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_input, for_weight, _ = ctx.needs_input_grad
        layer, saved = ctx.layer, iter(ctx.saved_tensors)
        quantizers = layer.quantizers
        rows, columns = _copies(quantizers.grad_output, grad_output, for_input, for_weight)
        grad_input = grad_weight = None
        if rows is not None:
            grad_input = layer.multiply(rows, quantizers.weight.assemble(saved), ctx.dtypes[0])
        if columns is not None:
            grad_weight = layer.multiply(columns, quantizers.input.assemble(saved), ctx.dtypes[1])
        return grad_input, grad_weight, None


def _decoded(matrix: QuantizedMatrix) -> Tensor:
    rows, pairs = matrix.data.shape
    return dequantized(matrix, (rows, 2 * pairs), torch.float32)


def _copies(
    quantizer: Quantizer, matrix: Tensor, rowwise: bool, columnwise: bool
) -> list[QuantizedMatrix | None]:
    tensors = iter(quantized_copies(quantizer, matrix, rowwise=rowwise, columnwise=columnwise))
    return [quantizer.assemble(tensors) if wanted else None for wanted in (rowwise, columnwise)]
