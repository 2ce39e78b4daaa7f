"""What every quantiser offers, and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from quantcheck.reference_impl.quantizers.blocks import Block
from quantcheck.reference_impl.values import Value


class Scaling(Enum):
    """The layouts of scales that a GEMM can be asked to apply."""

    TENSOR = "tensor"
    ROW = "row"
    BLOCK_128 = "block_128"
    MX = "mx"
    NVFP4 = "nvfp4"


@dataclass(frozen=True)
class QuantizedMatrix:
    """One GEMM operand, stored row-major with the summed dimension last.

    `scales` holds one decode factor for each block, unpadded and unswizzled.
    """

    quantizer: Quantizer
    data: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None

    def dequantize(self) -> Tensor:
        return self.quantizer.dequantize(self)

    def tensors(self) -> list[Tensor]:
        extra = [] if self.tensor_scale is None else [self.tensor_scale]
        return [self.data, self.scales, *extra]


class Quantizer(Value, ABC):
    """One with a `key` is a constant of a compiled graph. Any other runs in eager mode."""

    block: Block

    @property
    @abstractmethod
    def scaling(self) -> Scaling: ...

    @abstractmethod
    def rowwise(self, matrix: Tensor) -> QuantizedMatrix:
        """Quantise for a GEMM that sums over the columns of `matrix`."""

    def columnwise(self, matrix: Tensor, rowwise: QuantizedMatrix | None = None) -> QuantizedMatrix:
        """Quantise for a GEMM that sums over the rows. The result is stored transposed.

        Pass the row-wise copy if there is one: it saves work where both hold the same values.
        """
        return self.rowwise(self.transposed(matrix))

    def transposed(self, matrix: Tensor) -> Tensor:
        """What the column-wise copy holds."""
        return matrix.t().contiguous()

    @abstractmethod
    def dequantize(self, matrix: QuantizedMatrix) -> Tensor: ...

    @abstractmethod
    def empty(self, rows: int, columns: int, device: torch.device) -> QuantizedMatrix:
        """Uninitialised storage with the layout that `rowwise` returns: what fakes need."""

    def assemble(self, tensors: Iterator[Tensor]) -> QuantizedMatrix:
        """The inverse of `QuantizedMatrix.tensors`, taking only what it needs from `tensors`."""
        return QuantizedMatrix(self, next(tensors), next(tensors))

    def copies(self, matrix: Tensor, *, columnwise: bool = True) -> list[QuantizedMatrix]:
        """The row-wise copy, then the column-wise one if it is wanted."""
        rows = self.rowwise(matrix)
        return [rows, self.columnwise(matrix, rows)] if columnwise else [rows]

    def assemble_copies(self, tensors: list[Tensor]) -> list[QuantizedMatrix]:
        """The inverse of `tensors_of`."""
        remaining = iter(tensors)
        rows = self.assemble(remaining)
        return [rows] if len(rows.tensors()) == len(tensors) else [rows, self.assemble(remaining)]

    def stores_like(self, other: Quantizer) -> bool:
        """Whether what `other` made can stand in for what this would make."""
        if self.key is not None or other.key is not None:
            return self.key == other.key
        ours, theirs = ((type(q), getattr(q, "format", None), q.block) for q in (self, other))
        return ours == theirs


def tensors_of(copies: list[QuantizedMatrix]) -> list[Tensor]:
    return [tensor for copy in copies for tensor in copy.tensors()]
