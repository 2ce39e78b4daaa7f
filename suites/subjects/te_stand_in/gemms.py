"""The extension's matrix multiplications, summed in float32.

They take cuBLAS's column-major terms, so the result is B times A.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from quantcheck.suites.subjects.te_stand_in.casts import column_sums, decoded, quantize, torch_dtype
from quantcheck.suites.subjects.te_stand_in.pointwise import derivative, gelu


def _operand(given: Any, *, sums_rows: bool) -> tuple[Tensor, Tensor | float]:
    """With the summed dimension last, and its decode factor."""
    if not hasattr(given, "_scale_inv"):
        # The extension takes an address and a shape, and would misread a view.
        if not given.is_contiguous():
            raise RuntimeError("a GEMM's operand is not contiguous")
        return (given.flatten(0, -2).t() if sums_rows else given).float(), 1.0
    # Hopper cannot transpose FP8, so the library must have kept the right copy.
    codes = given._transpose if sums_rows else given._data
    if codes is None or (sums_rows and given._transpose_invalid):
        raise RuntimeError(f"a GEMM's operand lacks its {'columns' if sums_rows else 'rows'}")
    return decoded(given, codes.flatten(1) if sums_rows else codes), given._scale_inv


def _product(a: Any, transa: bool, b: Any, transb: bool) -> Tensor:
    (left, first), (right, second) = (
        _operand(b, sums_rows=transb),
        _operand(a, sums_rows=not transa),
    )
    with torch.autocast("cuda", enabled=False):  # which does not reach into an extension
        product = left @ right.t()
    # In float32, the product of two small scales could underflow.
    return (product.double() * first * second).float()


@torch.no_grad()
def generic_gemm(
    a: Any,
    transa: bool,
    b: Any,
    transb: bool,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: Any,
    bias: Tensor | None,
    bias_dtype: Any,
    with_gelu: bool,
    gelu_input: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    split_accumulator: bool,
    *,
    alpha: float,
    beta: float,
    **overlap: Any,
) -> tuple[Any, Tensor | None, Tensor | None, None]:
    if any(each is not None and each is not False for each in overlap.values()):
        raise NotImplementedError("the stand-in overlaps no communication with a GEMM")
    like = a if out is None else out
    dtype = like.dtype if out_dtype is None else torch_dtype(out_dtype)
    result, grad_bias = alpha * _product(a, transa, b, transb), None
    if bias is not None and grad:
        grad_bias = column_sums(b).to(dtype)
    elif bias is not None:
        result += bias
    if with_gelu and gelu_input is not None and grad:
        result = derivative(gelu, result, gelu_input.view(result.shape))
    elif with_gelu:
        gelu_input = result.to(torch_dtype(bias_dtype) if hasattr(a, "_scale_inv") else dtype)
        result = gelu(result)
    if out is None:
        return quantize(result.to(dtype), quantizer), grad_bias, gelu_input, None
    result = result.view(out.shape)
    return out.copy_(result + beta * out if accumulate else result), grad_bias, gelu_input, None


@torch.no_grad()
def te_general_grouped_gemm(
    a: Sequence[Any],
    transa: bool,
    b: Sequence[Any],
    transb: bool,
    outs: Sequence[Tensor],
    out_dtype: Any,
    splits: Sequence[int],
    biases: Sequence[Tensor],
    bias_dtype: Any,
    single_output: bool,
    gelu_inputs: Sequence[Tensor],
    grad: bool,
    workspaces: Sequence[Tensor],
    workspace_size: int,
    accumulate: bool,
    *tuning: object,
) -> Sequence[Tensor]:
    """An empty tensor among `biases` stands for none. With `grad`, they are written."""
    if single_output:
        outs = outs[0].view(-1, outs[0].shape[-1]).split(list(splits))
    for first, second, out, bias in zip(a, b, outs, biases, strict=True):
        result = _product(first, transa, second, transb)
        if bias.numel() and grad:
            bias.copy_(column_sums(second))
        elif bias.numel():
            result += bias
        out.copy_(result + out if accumulate else result)
    return biases


FUNCTIONS = MappingProxyType({f.__name__: f for f in (generic_gemm, te_general_grouped_gemm)})
