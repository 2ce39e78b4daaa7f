"""GEMM operands, and how they cross a custom op's boundary."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from quantcheck.reference_impl.kernels.tuning import Tuning, tuning_for
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer, Scaling
from quantcheck.reference_impl.quantizers.blocks import WHOLE, Block, grid_shape
from quantcheck.reference_impl.quantizers.fp8 import Float8Storage
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import RUN, NVFP4Quantizer
from quantcheck.reference_impl.values import from_key

# A plain tensor is an unquantised operand. Either kind has the summed dimension last.
Operand = Tensor | QuantizedMatrix

# The blocks that the kernels take, by the method that decodes them.
_KNOWN_BLOCKS: Mapping[object, tuple[Block, ...]] = MappingProxyType(
    {
        Float8Storage.dequantize: ((WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128)),
        MXQuantizer.dequantize: ((1, 32),),
        NVFP4Quantizer.dequantize: ((1, RUN), (RUN, RUN)),
    }
)


def assemble(tensors: Sequence[Tensor], quantizer_key: str | None) -> Operand:
    if quantizer_key is None:
        return tensors[0]
    matrix: QuantizedMatrix = from_key(quantizer_key).assemble(iter(tensors))
    return matrix


def data_of(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.data


def scaling_of(operand: Operand) -> Scaling | None:
    return None if isinstance(operand, Tensor) else operand.quantizer.scaling


def summed_length(operand: Operand) -> int:
    """Only FP4 is stored as unsigned bytes, two codes to each."""
    data = data_of(operand)
    return data.shape[-1] * (2 if data.dtype == torch.uint8 else 1)


def scale_block(matrix: QuantizedMatrix) -> tuple[int, int]:
    """What one stored scale covers. NVFP4 repeats a square block's for each of its rows."""
    return (1, RUN) if scaling_of(matrix) is Scaling.NVFP4 else matrix.quantizer.block


def decoded(operand: Operand) -> Tensor:
    return operand.float() if isinstance(operand, Tensor) else operand.dequantize()


def require_same_length(a: Operand, b: Operand) -> None:
    if summed_length(a) != summed_length(b):
        raise ValueError(f"cannot sum {summed_length(a)} columns against {summed_length(b)}")


def require_scales(
    operand: Operand, name: str, *, groups: int = 1, along: int | None = None
) -> None:
    """A kernel trusts these shapes. With `along`, the groups lie along that axis of a matrix."""
    if isinstance(operand, Tensor):
        return
    block = scale_block(operand)
    grid = list(grid_shape(operand.data.shape[-2], summed_length(operand), block))
    if along is not None and block[along] == WHOLE:
        grid[along] = groups
    expected = torch.Size((*operand.data.shape[:-2], *grid))
    if operand.scales.shape != expected:
        raise ValueError(
            f"{name} needs scales of shape {tuple(expected)}, not {tuple(operand.scales.shape)}"
        )
    if operand.tensor_scale is not None and operand.tensor_scale.numel() != groups:
        raise ValueError(f"{name} needs {groups} tensor scales, not {operand.tensor_scale.numel()}")


def tuning_for_product(a: Operand, b: Operand) -> Tuning | None:
    """None where the twin must run. A custom quantiser may store values in a way of its own."""
    first, second = data_of(a), data_of(b)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        alike = scaling_of(a) is scaling_of(b) and first.dtype == second.dtype
    else:
        known = has_known_layout(a.quantizer) and has_known_layout(b.quantizer)
        alike = known and scale_block(a)[1] == scale_block(b)[1]
    dtypes = [first.dtype, second.dtype]
    if isinstance(a, QuantizedMatrix) and a.tensor_scale is not None:
        dtypes.append(a.scales.dtype)
    return tuning_for(first, *dtypes) if alike else None


def has_known_layout(quantizer: Quantizer) -> bool:
    blocks = _KNOWN_BLOCKS.get(type(quantizer).dequantize)
    return blocks is not None and quantizer.block in blocks
