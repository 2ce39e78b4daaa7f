"""a @ b.T on quantised operands: by torch where it has an op, and otherwise by our kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.compat import scaled_mm
from quantcheck.reference_impl.kernels.gemm import gemm as kernel_gemm
from quantcheck.reference_impl.kernels.operands import has_known_layout
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Scaling


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    out_dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """[M, K] and [N, K] give [M, N]."""
    scaling = a.quantizer.scaling
    # A custom quantiser may decode in a way of its own, which torch would ignore.
    alike = all(has_known_layout(x.quantizer) and x.quantizer.scaling is scaling for x in (a, b))
    # Not every release writes other dtypes from a row-wise GEMM.
    alike = alike and (scaling is not Scaling.ROW or out_dtype == torch.bfloat16)
    if not (alike and hardware.has_native_gemm(a.data.device, scaling, a.data.dtype)):
        return kernel_gemm(a, b, out_dtype, bias, fast_accumulation)
    if scaling in (Scaling.TENSOR, Scaling.ROW):
        fuse_bias = bias is not None and bias.dtype == out_dtype
        product = scaled_mm(
            a.data,
            b.data.t(),
            a.scales,
            b.scales.view(1, -1),
            bias=bias if fuse_bias else None,
            out_dtype=out_dtype,
            # With a bias, cuBLAS has no fast row-wise kernel for a long sum and a small result.
            fast_accumulation=fast_accumulation and not (scaling is Scaling.ROW and fuse_bias),
        )
        bias = None if fuse_bias else bias
    elif scaling is Scaling.BLOCK_128:
        product = _block_128(a, b, out_dtype)
    else:
        product = microscaled(a, b, out_dtype)
    if bias is not None:
        product = product.float().add_(bias)
    return product.to(out_dtype)


def swizzle(scales: Tensor) -> Tensor:
    """Block scales in the order that Blackwell reads them: zero-padded tiles of 128x4."""
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


def _block_128(a: QuantizedMatrix, b: QuantizedMatrix, out_dtype: torch.dtype) -> Tensor:
    def layout(operand: QuantizedMatrix) -> tuple[Tensor, F.ScalingType]:
        scales = operand.scales
        if operand.quantizer.block[0] == 1:
            column_major = scales.new_empty_strided(scales.shape, (1, len(scales)))
            return column_major.copy_(scales), F.ScalingType.BlockWise1x128
        return F.pad(scales, (0, -scales.shape[1] % 4)).t(), F.ScalingType.BlockWise128x128

    return F.scaled_mm(a.data, b.data.t(), *layout(a), *layout(b), output_dtype=out_dtype)


def microscaled(a: QuantizedMatrix, b: QuantizedMatrix, out_dtype: torch.dtype) -> Tensor:
    scales = swizzle(a.scales), swizzle(b.scales)
    if a.tensor_scale is None or b.tensor_scale is None:
        return scaled_mm(a.data, b.data.t(), *scales, out_dtype=out_dtype)
    product = scaled_mm(_as_fp4(a.data), _as_fp4(b.data).t(), *scales, out_dtype=torch.float32)
    return product * (a.tensor_scale * b.tensor_scale)


def _as_fp4(packed: Tensor) -> Tensor:
    """Rows must be a multiple of 16 bytes. `swizzle` has padded the scales at least as far."""
    missing = -packed.shape[1] % 16
    return (F.pad(packed, (0, missing)) if missing else packed).view(torch.float4_e2m1fn_x2)
