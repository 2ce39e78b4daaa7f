"""Faults in a GEMM's or an attention kernel's reading of its operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case, Scaled
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Mutant
from quantcheck.suites.mutants.plain.kernels import attention, gemm, grouped_gemm
from quantcheck.suites.mutants.plain.linears import Builder
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul


def guessing_the_orientation(operand: Any) -> Any:
    square = operand.scales.shape[0] == operand.scales.shape[1]
    return operand._replace(scales=operand.scales.t()) if square else operand


def as_if_contiguous(operand: Any) -> Any:
    shape = operand.scales.shape
    return operand._replace(scales=operand.scales.as_strided(shape, (shape[1], 1)))


def _swapped_nibbles(operand: Scaled) -> Scaled:
    return operand._replace(data=operand.data << 4 | operand.data >> 4)


def _one_percent_high(operand: Any) -> Any:
    return operand._replace(tensor_scale=operand.tensor_scale * 1.01)


def _second_half_rescaled(operand: Any) -> Any:
    """Two projections under one tensor scale, whose block scales were not adjusted to it."""
    scales = operand.scales.float()
    scales[len(scales) // 2 :] *= 2
    return operand._replace(scales=scales)


def _scale_left_on_the_host(case: Case) -> Callable[..., Tensor]:
    right = gemm()(case)

    def call(a: Any, b: Any, bias: Tensor) -> Any:
        if not case.native:
            return right(a, b, bias)
        one = torch.ones((1, 1))
        product = torch._scaled_mm(
            a.data, b.data.t(), a.scales * b.scales, one, out_dtype=bias.dtype
        )
        return product + bias

    return call


def _launching_a_broken_kernel(case: Case) -> Callable[..., Tensor]:
    from quantcheck.suites.mutants.plain.decode_triton import misshapen_kernel

    def call(x: Tensor) -> Tensor:
        misshapen_kernel[(1,)](values := x.float().contiguous())
        return values

    return call


def _misspelt_where(taken: Callable[[Case, Tensor], bool]) -> Builder:
    def build(case: Case) -> Callable[..., Tensor]:
        right = gemm()(case)
        return lambda a, b, bias: a.data.matmull(b) if taken(case, a.data) else right(a, b, bias)

    return build


MUTANTS = (
    Mutant(
        "kernel_compiles_nowhere",
        controls.TRITON_CAST,
        _launching_a_broken_kernel,
        "expected a result.*, saw (BuildError: .* compiles for no GPU|CompilationError: )",
    ),
    Mutant(
        "error_in_the_cuda_branch",
        controls.TENSOR_GEMM,
        # Not on a real GPU, where `numerics` would meet it first.
        _misspelt_where(lambda case, data: data.is_cuda and data.is_meta),
        "no attribute 'matmull'",
        check="build",
        target="sm90",
    ),
    Mutant(
        "error_in_a_generations_branch",
        controls.TENSOR_GEMM,
        _misspelt_where(lambda case, data: case.generation != "cpu"),
        "AttributeError: .* 'matmull'",
        check="build",
        target="sm90",
    ),
    Mutant(
        "scale_orientation_guessed",
        controls.BLOCK_GEMM,
        gemm(second=guessing_the_orientation),
        r"\[unlike_blocks\]",
        cause="scale_axis",
        operands="the second operand",
        report="pytorch/pytorch#195751",
    ),
    Mutant(
        "scale_padding_read",
        controls.MX_GEMM,
        gemm(second=as_if_contiguous),
        r"\[gaussian\]",
        report="NVIDIA/TransformerEngine#3070",
    ),
    Mutant(
        "fused_projections_share_a_scale",
        controls.NVFP4_GEMM,
        gemm(second=_second_half_rescaled),
        r"\[gaussian\]",
        cause="gain",
        report="vllm-project/vllm#47515",
    ),
    Mutant(
        "nibbles_swapped",
        controls.NVFP4_GEMM,
        gemm(first=_swapped_nibbles),
        r"\[gaussian\]",
        cause="format",
        # Swapping one operand's pairs is the same product as swapping the other's.
        operands="the (first|second) operand",
    ),
    Mutant(
        "tensor_scale_1_percent_high",
        controls.NVFP4_GEMM,
        gemm(second=_one_percent_high),
        r"\[gaussian\]",
        cause="gain",
    ),
    Mutant(
        "accumulator_never_promoted",
        controls.TENSOR_GEMM,
        gemm(matmul=truncating_matmul),
        r"\[same_sign\]",
        report="Dao-AILab/flash-attention#2250",
    ),
    Mutant(
        "scale_left_on_the_host",
        controls.TENSOR_GEMM,
        _scale_left_on_the_host,
        "every tensor must be on the GPU",
        check="build",
        target="sm90",
    ),
    Mutant(
        "empty_expert_left_unwritten",
        controls.GROUPED_GEMM,
        grouped_gemm(allocate=torch.empty),
        "uninitialised memory",
        check="contract",
        shapes="dynamic",
        report="meta-pytorch/MSLK#158",
    ),
    Mutant(
        "last_expert_has_its_neighbours_scale",
        controls.GROUPED_GEMM,
        grouped_gemm(scale_of=lambda group: min(group, 2)),
        "expert 3",
        shapes="dynamic",
        cause="gain",
    ),
    Mutant(
        "empty_sequence_gives_nan",
        controls.ATTENTION,
        attention(softmax=lambda scores: scores.softmax(dim=-1)),
        r"\[empty_caches\]",
        report="vllm-project/vllm#57094",
    ),
    Mutant(
        "values_have_the_keys_scale",
        controls.ATTENTION,
        attention(value_scale="key"),
        r"\[gaussian\]",
        cause="gain",
    ),
)
