"""Linear layers, each written another way.

A quantiser gets a matrix with the summed dimension last, and its name: x and weight, then dy and
weight_t for the input's gradient, then dy_t and x_t for the weight's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

Builder = Callable[[Case], Any]
Coded = tuple[Tensor, Tensor]  # codes, and a decode factor
Quantizer = Callable[[Tensor, str], Coded]
Matmul = Callable[[Tensor, Tensor], Tensor]
Gemm = Callable[[Tensor, str, Tensor, str, Tensor | None], Tensor]


def float32_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float().t()


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    top = torch.finfo(dtype).max
    return values.clamp(-top, top).to(dtype)


def dtype_of(operand: str) -> torch.dtype:
    return E5M2 if operand.startswith("dy") else E4M3


def unquantised(matrix: Tensor, operand: str) -> Coded:
    return matrix, matrix.new_ones((), dtype=torch.float32)


def per_tensor(matrix: Tensor, operand: str, dtype: torch.dtype | None = None) -> Coded:
    dtype = dtype or dtype_of(operand)
    scale = torch.finfo(dtype).max / matrix.abs().max().float().clamp(min=1e-12)
    return to_fp8(matrix.float() * scale, dtype), 1 / scale


def covering_power_of_two(amax: Tensor, top: float = 448.0) -> Tensor:
    """The least 2^n with amax <= top * 2^n. A GPU's logarithm is not exact enough for this."""
    bits = (amax.float() / top).view(torch.int32)
    exponent = (bits >> 23 & 0xFF) + (bits & 0x7FFFFF > 0).int()
    power = (exponent.clamp(1, 254) << 23).view(torch.float32)
    return torch.where(amax > 0, power, amax + 1)  # 1 for zeros, and NaN for NaN


def per_row(matrix: Tensor, operand: str) -> Coded:
    decode = covering_power_of_two(matrix.abs().amax(dim=1, keepdim=True))
    return to_fp8(matrix.float() / decode, E4M3), decode


def microscaled(matrix: Tensor, operand: str, block: int = 32) -> Coded:
    codes, decode = per_row(matrix.reshape(-1, block), operand)
    return (codes.float() * decode).view(matrix.shape), decode.new_ones(())


def only_in(operand: str, faulty: Quantizer, correct: Quantizer = per_tensor) -> Quantizer:
    return lambda matrix, name: (faulty if name == operand else correct)(matrix, name)


def linear_from(gemm: Gemm) -> Builder:
    """From gemm(a, a's name, b, b's name, bias) = a @ b.T + bias."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return gemm(x, "x", weight, "weight", bias)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
            x, weight = ctx.saved_tensors
            return (
                gemm(dy, "dy", weight.t(), "weight_t", None),
                gemm(dy.t(), "dy_t", x.t(), "x_t", None),
                dy.sum(dim=0),
            )

    return applying(Function)


def applying(function: Any) -> Builder:
    def build(case: Case) -> Callable[[Tensor], Any]:
        weight, bias = case.params["weight"], case.params["bias"]
        return lambda x: function.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

    return build


def product(a: Coded, b: Coded, matmul: Matmul = float32_matmul) -> Tensor:
    return matmul(a[0], b[0]) * a[1] * b[1].t()


def fused(quantize: Quantizer = per_tensor, matmul: Matmul = float32_matmul) -> Builder:
    """Scales and bias in float32, and one rounding."""

    def gemm(a: Tensor, a_name: str, b: Tensor, b_name: str, bias: Tensor | None) -> Tensor:
        result = product(quantize(a, a_name), quantize(b, b_name), matmul)
        return (result if bias is None else result + bias).to(a.dtype)

    return linear_from(gemm)


def rounding_thrice(matmul: Matmul = float32_matmul) -> Builder:
    """Divides by a decode factor, and rounds before the scales, after them and after the bias."""

    def quantize(matrix: Tensor, operand: str) -> Coded:
        decode = matrix.abs().max().float() / torch.finfo(dtype_of(operand)).max
        decode = torch.where(decode == 0, 1.0, decode)
        return to_fp8(matrix.float() / decode, dtype_of(operand)), decode

    def gemm(a: Tensor, a_name: str, b: Tensor, b_name: str, bias: Tensor | None) -> Tensor:
        (a_codes, a_scale), (b_codes, b_scale) = quantize(a, a_name), quantize(b, b_name)
        result = (matmul(a_codes, b_codes).to(a.dtype).float() * (a_scale * b_scale)).to(a.dtype)
        return result if bias is None else result + bias

    return linear_from(gemm)


def double_precision(matmul: Matmul = float32_matmul) -> Builder:
    """Scales in float64, where the product with a scale is not rounded before the cast."""

    def quantize(matrix: Tensor, operand: str) -> Coded:
        amax = matrix.double().abs().max()
        scale = torch.where(amax > 0, torch.finfo(dtype_of(operand)).max / amax, 1.0)
        return to_fp8((matrix.double() * scale).float(), dtype_of(operand)), 1 / scale

    return fused(quantize, lambda a, b: matmul(a, b).double())


def fake_quantised(matmul: Matmul = float32_matmul) -> Builder:
    """Dequantises to the activation dtype, as quantisation-aware training does."""

    def fake(matrix: Tensor, operand: str) -> Tensor:
        codes, decode = per_tensor(matrix, operand)
        return (codes.float() * decode).to(matrix.dtype)

    def gemm(a: Tensor, a_name: str, b: Tensor, b_name: str, bias: Tensor | None) -> Tensor:
        result = matmul(fake(a, a_name), fake(b, b_name)).to(a.dtype)
        return result if bias is None else result + bias

    return linear_from(gemm)


def saving_codes(quantize: Quantizer = per_tensor) -> Builder:
    """Quantises the column-wise input in the forward pass, and saves that in its place."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            codes, decode = quantize(x.t(), "x_t")
            ctx.save_for_backward(codes.float(), decode, weight)
            return (product(quantize(x, "x"), quantize(weight, "weight")) + bias).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
            codes, decode, weight = ctx.saved_tensors
            return (
                product(quantize(dy, "dy"), quantize(weight.t(), "weight_t")),
                product(quantize(dy.t(), "dy_t"), (codes, decode)),
                dy.sum(dim=0),
            )

    return applying(Function)


def after(change: Callable[[Any, Tensor, Case], Any], builder: Builder | None = None) -> Builder:
    """A correct linear whose output then goes through change(y, x, case)."""

    def build(case: Case) -> Callable[[Tensor], Any]:
        built = (builder or fused())(case)
        layer: Any = getattr(built, "call", built)
        return lambda x: change(layer(x), x, case)

    return build
