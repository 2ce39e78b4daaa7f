"""The formats that only inference uses: integers, and MXFP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.reference_impl.formats import (
    E8M0_BIAS,
    E8M0_NAN,
    FLOAT32_MANTISSA_BITS,
    FLOAT32_MAX,
    divide,
    from_e2m1,
    from_e8m0,
    to_e2m1,
)
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer, Scaling
from quantcheck.reference_impl.quantizers.blocks import (
    WHOLE,
    Block,
    block_amax,
    grid_shape,
    scale_blocks,
)

_E2M1_MAX_EXPONENT = 2
_HALF_OF_E2M1S_LAST_PLACE = 1 << (FLOAT32_MANTISSA_BITS - 2)


@dataclass(frozen=True)
class IntegerQuantizer(Quantizer):
    """Symmetric, with each code in an int8. A NaN or an infinity makes its block's scale NaN."""

    bits: int = 8
    block: Block = (1, WHOLE)

    @property
    def scaling(self) -> Scaling:
        return Scaling.ROW if self.block[1] == WHOLE else Scaling.BLOCK_128

    def rowwise(self, matrix: Tensor) -> QuantizedMatrix:
        amax, top = block_amax(matrix, self.block), 2 ** (self.bits - 1) - 1
        encode = torch.where(amax == 0, 1.0, divide(top, amax).clamp(max=FLOAT32_MAX))
        codes = scale_blocks(matrix, encode, self.block).nan_to_num_(0.0).round_().clamp_(-top, top)
        decode = torch.where(amax.isfinite(), encode.reciprocal(), torch.nan)
        return QuantizedMatrix(self, codes.to(torch.int8), decode.contiguous())

    def dequantize(self, matrix: QuantizedMatrix) -> Tensor:
        return scale_blocks(matrix.data, matrix.scales, self.block)

    def empty(self, rows: int, columns: int, device: torch.device) -> QuantizedMatrix:
        data = torch.empty(rows, columns, dtype=torch.int8, device=device)
        scales = data.new_empty(grid_shape(rows, columns, self.block), dtype=torch.float32)
        return QuantizedMatrix(self, data, scales)


@dataclass(frozen=True)
class MXFP4Quantizer(Quantizer):
    """Amax is rounded to E2M1's precision before its exponent is taken, so that little clips.

    A NaN or an infinity makes its block's scale NaN.
    """

    block: Block = (1, 32)

    @property
    def scaling(self) -> Scaling:
        return Scaling.MX

    def rowwise(self, matrix: Tensor) -> QuantizedMatrix:
        amax = block_amax(matrix, self.block)
        rounded = amax.nan_to_num(0.0, 0.0).view(torch.int32) + _HALF_OF_E2M1S_LAST_PLACE
        biased = ((rounded >> FLOAT32_MANTISSA_BITS) - _E2M1_MAX_EXPONENT).clamp(min=0)
        data = to_e2m1(scale_blocks(matrix, from_e8m0(2 * E8M0_BIAS - biased), self.block))
        scales = torch.where(amax.isfinite(), biased, E8M0_NAN).to(torch.uint8).contiguous()
        return QuantizedMatrix(self, data, scales.view(torch.float8_e8m0fnu))

    def dequantize(self, matrix: QuantizedMatrix) -> Tensor:
        decode = from_e8m0(matrix.scales.view(torch.uint8))
        return scale_blocks(from_e2m1(matrix.data), decode, self.block)

    def empty(self, rows: int, columns: int, device: torch.device) -> QuantizedMatrix:
        data = torch.empty(rows, columns // 2, dtype=torch.uint8, device=device)
        scales = data.new_empty(grid_shape(rows, columns, self.block), dtype=torch.float8_e8m0fnu)
        return QuantizedMatrix(self, data, scales)
