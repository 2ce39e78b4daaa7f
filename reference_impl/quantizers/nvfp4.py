"""NVFP4: E2M1 data, an E4M3 scale for each block of 16, and a float32 scale for the tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.reference_impl.formats import (
    E2M1_MAX,
    FLOAT32_MAX,
    FP8_FORMATS,
    divide,
    from_e2m1,
    to_e2m1,
    to_fp8,
)
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer, Scaling
from quantcheck.reference_impl.quantizers.blocks import Block, block_amax, scale_blocks

RUN = 16
_SCALE_FORMAT = FP8_FORMATS["e4m3"]
# TransformerEngine's fixed signs, + + + - + - - - - - - + - + - -, with bit i set for a minus.
NEGATED = 0b1101_0111_1110_1000


@dataclass(frozen=True)
class NVFP4Quantizer(Quantizer):
    """With 16x16 blocks, the scale is stored once for each of the block's rows.

    Zeros give zeros. E2M1 has neither NaN nor infinity, so either one makes the tensor's scale
    non-finite, and with it every decoded value.
    """

    block: Block = (1, RUN)
    hadamard: bool = False  # applies to the column-wise copy only
    stochastic: bool = False

    @property
    def scaling(self) -> Scaling:
        return Scaling.NVFP4

    def rowwise(self, matrix: Tensor) -> QuantizedMatrix:
        amax = self.run_amax(matrix)
        encode, tensor_scale = self.tensor_factors(amax.max())
        return QuantizedMatrix(self, *self.cast(matrix, amax, encode), tensor_scale)

    def transposed(self, matrix: Tensor) -> Tensor:
        transposed = matrix.t().contiguous()
        return hadamard_transform(transposed) if self.hadamard else transposed

    def run_amax(self, matrix: Tensor) -> Tensor:
        """For each run of 16, the amax of the block that it lies in."""
        return block_amax(matrix, self.block).repeat_interleave(self.block[0], dim=0)

    def tensor_factors(self, tensor_amax: Tensor) -> tuple[Tensor, Tensor]:
        """The tensor's encode factor, and the decode factor that is stored."""
        encode = divide(_SCALE_FORMAT.max * E2M1_MAX, tensor_amax).clamp(max=FLOAT32_MAX)
        encode = torch.where((tensor_amax == 0) | tensor_amax.isinf(), 1.0, encode)
        return encode, torch.where(tensor_amax.isinf(), torch.inf, encode.reciprocal())

    def cast(self, matrix: Tensor, amax: Tensor, encode: Tensor) -> tuple[Tensor, Tensor]:
        """The data and the block scales, from each run's amax and its tensor's encode factor."""
        scales = to_fp8(amax * (encode * (1 / E2M1_MAX)), _SCALE_FORMAT).contiguous()
        block_encode = (scales.float() * encode.reciprocal()).reciprocal().clamp(max=FLOAT32_MAX)
        scaled = scale_blocks(matrix, block_encode, (1, RUN))
        return to_e2m1(scaled, stochastic=self.stochastic), scales

    def dequantize(self, matrix: QuantizedMatrix) -> Tensor:
        assert matrix.tensor_scale is not None
        decode = matrix.scales.float() * matrix.tensor_scale
        return scale_blocks(from_e2m1(matrix.data), decode, (1, RUN))

    def empty(self, rows: int, columns: int, device: torch.device) -> QuantizedMatrix:
        data = torch.empty(rows, columns // 2, dtype=torch.uint8, device=device)
        scales = data.new_empty(rows, columns // RUN, dtype=_SCALE_FORMAT.dtype)
        return QuantizedMatrix(self, data, scales, data.new_empty((), dtype=torch.float32))

    def assemble(self, tensors: Iterator[Tensor]) -> QuantizedMatrix:
        return QuantizedMatrix(self, next(tensors), next(tensors), next(tensors))


def hadamard_transform(matrix: Tensor) -> Tensor:
    """Rotate each run of 16 to spread its outliers. It cancels between a GEMM's two operands."""
    require_bfloat16(matrix)
    position = torch.arange(RUN, device=matrix.device)
    signs = 1 - 2 * ((NEGATED >> position) & 1)
    runs = matrix.float().reshape(-1, RUN) * signs
    for stride in (1, 2, 4, 8):
        first, second = runs.view(-1, 2, stride).unbind(1)
        runs = torch.stack([first + second, first - second], dim=1)
    return (runs / 4).view(matrix.shape).to(matrix.dtype)


def require_bfloat16(matrix: Tensor) -> None:
    if matrix.dtype != torch.bfloat16:
        raise TypeError(
            f"NVFP4's Hadamard transform takes bfloat16, not {matrix.dtype}: "
            "use bfloat16 activations, or disable_rht=True"
        )


def require_whole_runs(matrix: Tensor, *, rowwise: bool, columnwise: bool) -> None:
    if (rowwise and matrix.shape[1] % RUN) or (columnwise and len(matrix) % RUN):
        raise ValueError(f"NVFP4 needs whole blocks of {RUN}, which {tuple(matrix.shape)} lacks")
