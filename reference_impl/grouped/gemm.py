"""The three grouped GEMMs in float32, with no exchange with the host on any device.

Each multiplies all rows for every group and selects that group's, so it does `groups` times the
arithmetic of a kernel. Selecting, unlike multiplying by a mask, keeps a NaN within its group.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impl.gemm import float32_product
from reference_impl.grouped.layout import Groups
from reference_impl.grouped.quantize import GroupedMatrix
from reference_impl.quantizers.base import QuantizedMatrix
from reference_impl.quantizers.nvfp4 import NVFP4Quantizer


def grouped_gemm(
    a: GroupedMatrix | Tensor,
    weights: Sequence[QuantizedMatrix | Tensor],
    groups: Groups,
    out_dtype: torch.dtype,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """Forward and input gradient: [rows, K], row-wise, and an [N, K] for each group give [rows, N].

    A plain tensor is an unquantised operand, and has no padding.
    """
    rows = a.float() if isinstance(a, Tensor) else groups.unpad(a.dequantize())
    output = None
    for group, weight in enumerate(weights):
        decoded = weight.float() if isinstance(weight, Tensor) else weight.dequantize()
        product = float32_product(rows, decoded)
        if biases:
            product += biases[group]
        mine = (groups.of_row == group)[:, None]
        output = product if output is None else torch.where(mine, product, output)
    assert output is not None
    return output.to(out_dtype)


def grouped_weight_gemm(
    a: GroupedMatrix | Tensor, b: GroupedMatrix | Tensor, groups: Groups, out_dtype: torch.dtype
) -> list[Tensor]:
    """Weight gradient: [rows, N] and [rows, K], column-wise, give an [N, K] for each group."""
    # Padding holds zeros and can be dropped, unless a rotation has spread the rows into it.
    padded = _is_rotated(a) or _is_rotated(b)
    owner = groups.of_slot if padded else groups.of_row
    left, right = _columns(a, groups, padded), _columns(b, groups, padded)
    products = []
    for group in range(groups.count):
        mine = owner == group
        product = float32_product(torch.where(mine, left, 0.0), torch.where(mine, right, 0.0))
        products.append(product.to(out_dtype))
    return products


def grouped_sum(matrix: Tensor, groups: Groups) -> list[Tensor]:
    """Bias gradient: each group's float32 sum. `index_add` would not be repeatable on a GPU."""
    return [
        torch.where((groups.of_row == group)[:, None], matrix, 0.0).sum(dim=0, dtype=torch.float32)
        for group in range(groups.count)
    ]


def _is_rotated(operand: GroupedMatrix | Tensor) -> bool:
    quantizer = None if isinstance(operand, Tensor) else operand.stored.quantizer
    return isinstance(quantizer, NVFP4Quantizer) and quantizer.hadamard


def _columns(operand: GroupedMatrix | Tensor, groups: Groups, padded: bool) -> Tensor:
    if isinstance(operand, Tensor):
        return (groups.pad(operand) if padded else operand).float().t()
    decoded = operand.dequantize()
    return decoded if padded else decoded.index_select(1, groups.slots)
