"""Faults in code for inference: its formats, its conventions and its checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Mutant
from quantcheck.suites.mutants.plain import schemes, serving


def _offset_twice(case: Case) -> Any:
    """The stored exponent loses the format's offset of 2, which it has lost already."""
    quantize = controls.MX_EVEN_CAST.build(case)
    assert callable(quantize)
    return lambda x: quantize(x) / 4


def _ties_toward_zero(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    return schemes.to_nearest(scaled * (1 - 2**-20), dtype)


def _under_the_largest_scale(parts: Sequence[Any]) -> Tensor:
    largest = torch.stack([part.scales for part in parts]).max()
    return torch.cat([part.data.float() for part in parts]) * largest


class _KeepingItsAxis(serving.AxisScaled):
    def t(self) -> serving.AxisScaled:
        return replace(super().t(), axis=self.axis)

    def reshape(self, *shape: int) -> serving.AxisScaled:
        """It cuts the scales to fit, so the fault raises no error."""
        made = super().reshape(*shape)
        return replace(made, decode=made.decode.narrow(-2, 0, made.shape[-2]))


MUTANTS = (
    Mutant(
        "undeclared_floor",
        controls.ROWS,
        serving.rows(1e-10),
        r"\[vanishing\]",
        cause="amax",
        operands="input",
    ),
    Mutant(
        "floor_above_the_declared",
        controls.FLOORED,
        serving.rows(1e-3),
        r"\[tiny\]",
        cause="amax",
        operands="input",
    ),
    Mutant(
        "all_in_bfloat16",
        controls.ROWS,
        serving.rows(narrow=True),
        r"\[gaussian\]",
        cause="scale_precision",
        operands="input",
    ),
    Mutant(
        "floor_beside_narrow_scales",
        controls.NARROW,
        serving.rows(1e-6, narrow=True),
        r"\[tiny\]",
        cause="amax",
        operands="input",
    ),
    Mutant(
        "ties_toward_zero",
        controls.MX_EVEN_CAST,
        schemes.quantizer(decode=serving.rounded_exponent, cast=_ties_toward_zero),
        r"\[ties\]",
        cause="rounding",
        operands="input",
    ),
    Mutant(
        "exponent_not_rounded",
        controls.MX_EVEN_CAST,
        schemes.quantizer(decode=schemes.floor_rule),
        r"\[gaussian\]",
        cause="scale_rule",
        operands="input",
    ),
    Mutant(
        "exponent_offset_twice",
        controls.MX_EVEN_CAST,
        _offset_twice,
        r"\[gaussian\]",
        cause="gain",
    ),
    Mutant(
        "transpose_keeps_axis",
        controls.VIEWS,
        serving.viewing(_KeepingItsAxis),
        r"\(transposed_and_reshaped\)",
    ),
    Mutant(
        "int8_truncated",
        controls.INT8,
        serving.integer_rows(torch.trunc),
        r"\(output\)",
        cause="truncation",
        operands="input|weight",
    ),
    Mutant("int4_group_size_assumed", controls.INT4_GEMM, serving.grouped_weights(128), "output"),
    Mutant(
        "zero_points_ignored",
        controls.SHIFTED_GEMM,
        serving.grouped_weights(shifts=False),
        r"\(output\)",
    ),
    Mutant(
        "merged_under_one_scale",
        controls.MERGED,
        serving.loading(_under_the_largest_scale),
        r"\(output\)",
    ),
)
