"""Tensor and sequence parallelism of one GEMM layer.

mode    a rank holds         so it has a part of     and ranks sum
column  some of the outputs  weight, grad_output     the input's gradient
row     some of the inputs   input, weight           the output

With sequence parallelism, what would be whole on each rank is split by tokens. It is quantised
first and gathered afterwards, and each rank keeps only its own tokens of a sum.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from quantcheck.reference_impl import collectives
from quantcheck.reference_impl.kernels.operands import Operand
from quantcheck.reference_impl.kernels.quantize import BUILT_IN, quantize
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.quantizers.blocks import WHOLE, amax_skipping_nan
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer


@dataclass(frozen=True)
class Split:
    mode: str
    sequence: bool
    group: str
    size: int

    def weight_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        is_column = self.mode == "column"
        if (out_features if is_column else in_features) % self.size:
            name = "output" if is_column else "input"
            raise ValueError(f"the {name} features must be divisible by the {self.size} ranks")
        if is_column:
            return out_features // self.size, in_features
        return out_features, in_features // self.size

    def output_tokens(self, tokens: int) -> int:
        if not self.sequence:
            return tokens
        if self.mode == "row" and tokens % self.size:
            raise ValueError(f"sequence_parallel needs tokens divisible by the {self.size} ranks")
        return tokens * self.size if self.mode == "column" else tokens // self.size

    def axis_of(self, role: str) -> int | None:
        """Along which a rank has only a part of that operand."""
        if role == "weight":
            return int(self.mode == "row")
        if role == ("input" if self.mode == "row" else "grad_output"):
            return 1
        return 0 if self.sequence else None

    def summed(self, partial: Tensor) -> Tensor:
        reduce = collectives.own_rows_of_the_sum if self.sequence else collectives.summed
        return reduce(partial, self.group)


def split_of(
    mode: str | None, sequence_parallel: bool, tp_group: Any, tp_size: int
) -> Split | None:
    """From upstream's arguments. As there, a single rank has no parallelism."""
    if mode not in (None, "column", "row"):
        raise ValueError(f"parallel_mode must be None, 'column' or 'row', not {mode!r}")
    if tp_group is None and tp_size != 1:
        raise NotImplementedError("without a tp_group, only tp_size=1 is supported")
    if mode is None or tp_group is None or tp_group.size() == 1:
        return None
    return Split(mode, bool(sequence_parallel), tp_group.group_name, tp_group.size())


def copies(
    split: Split | None,
    role: str,
    quantizer: Quantizer,
    matrix: Tensor,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
) -> list[QuantizedMatrix]:
    """Of this rank's part, with the scales that the whole matrix would have."""
    axis = split.axis_of(role) if split else None
    if split is None or axis is None or not _measures_across_ranks(quantizer):
        return quantize(quantizer, matrix, rowwise=rowwise, columnwise=columnwise)
    made = [_of_a_part(quantizer, matrix, axis, split.group)] if rowwise else []
    if columnwise and made and quantizer.block == (WHOLE, WHOLE):
        return [*made, quantizer.columnwise(matrix, made[0])]
    if columnwise:
        made.append(_of_a_part(quantizer, quantizer.transposed(matrix), 1 - axis, split.group))
    return made


def of_all_tokens(split: Split | None, role: str, operand: Operand, axis: int) -> Operand:
    """The copy whose tokens lie along `axis`, from all ranks if each has only some."""
    if split is None or split.axis_of(role) != 0:
        return operand
    if isinstance(operand, Tensor):
        return collectives.gathered(operand, split.group, axis)
    if type(operand.quantizer) not in BUILT_IN:
        raise NotImplementedError("sequence_parallel cannot gather a custom quantiser's scales")
    extent, scales = operand.quantizer.block[axis], operand.scales
    if extent != WHOLE:
        if operand.data.shape[axis] % extent and operand.tensor_scale is None:
            raise ValueError(f"sequence_parallel needs a multiple of {extent} tokens on each rank")
        scales = collectives.gathered(scales, split.group, axis)
    return replace(
        operand, data=collectives.gathered(operand.data, split.group, axis), scales=scales
    )


def summed_over_tokens(split: Split | None, gradient: Tensor | None) -> Tensor | None:
    """For a parameter that all ranks hold, and that has met only this rank's tokens."""
    if split is None or not split.sequence or gradient is None:
        return gradient
    return collectives.summed(gradient, split.group)


def _measures_across_ranks(quantizer: Quantizer) -> bool:
    """Delayed scales are reduced when they are updated, and a subclass has rules of its own."""
    kind = type(quantizer)
    return kind is NVFP4Quantizer or (kind is Float8Quantizer and WHOLE in quantizer.block)


def _of_a_part(quantizer: Quantizer, matrix: Tensor, axis: int, group: str) -> QuantizedMatrix:
    if isinstance(quantizer, NVFP4Quantizer):
        amax = quantizer.run_amax(matrix)
        encode, tensor_scale = quantizer.tensor_factors(collectives.largest(amax.max(), group))
        return QuantizedMatrix(quantizer, *quantizer.cast(matrix, amax, encode), tensor_scale)
    assert isinstance(quantizer, Float8Quantizer)
    amax = amax_skipping_nan(matrix, quantizer.block)
    if quantizer.block[axis] == WHOLE:
        amax = collectives.largest(amax, group)
    return quantizer.cast(matrix, *quantizer.factors(amax, matrix.dtype))
