"""The reference's kernels, as the ops `gemm`, `grouped_gemm` and `attention`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Scaled
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels.attention import attention_op
from quantcheck.reference_impl.kernels.gemm import gemm_op
from quantcheck.reference_impl.kernels.grouped_gemm import grouped_gemm_op
from quantcheck.reference_impl.kernels.tuning import has_triton
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.recipes import Recipe

_ROLES = {
    "forward": ("input", "weight"),
    "input_gradient": ("grad_output", "weight"),
    "weight_gradient": ("grad_output", "input"),
}
_INTERPRETED = "sm90"  # whose kernels run where there is no GPU


def gemm(case: Case, recipe: Recipe | None) -> quantcheck.Hooked:
    (a_key, b_key), fast = _keys(case, recipe), case.options["fast_accumulation"]

    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Any:
        return gemm_op(_tensors(a), a_key, _tensors(b), b_key, case.dtype, bias, fast)

    return on_kernels(case, call)


def grouped_gemm(case: Case, recipe: Recipe | None) -> quantcheck.Hooked:
    (a_key, b_key), fast = _keys(case, recipe), case.options["fast_accumulation"]

    def call(a: Scaled, b: Scaled, offsets: Tensor) -> Any:
        return grouped_gemm_op(_tensors(a), a_key, _tensors(b), b_key, offsets, case.dtype, fast)

    return on_kernels(case, call)


def attention(case: Case) -> quantcheck.Hooked:
    scales = [case.scales.get(name) for name in ("key", "value", "output")]
    dtype, top, causal = case.dtype, None, case.options["causal"]
    if "output" in case.scales:
        dtype, top = getattr(torch, case.recipe.input.format.torch_name), case.recipe.input.max

    def call(query: Tensor, *cache: Tensor) -> Tensor:
        output = query.new_empty(query.shape, dtype=dtype)
        attention_op(query, *cache, output, causal, *scales, top, None)
        return output

    return on_kernels(case, call)


def on_kernels(case: Case, call: Callable[..., Any]) -> quantcheck.Hooked:
    """A CPU interprets the kernels, or else times their twins."""
    is_on_a_cpu = case.generation == "cpu"
    if not has_triton() and not (is_on_a_cpu and case.timed):
        raise quantcheck.Unsupported("triton is not installed")
    generation = _INTERPRETED if is_on_a_cpu and not case.timed else case.generation
    return quantcheck.Hooked(call, context=functools.partial(hardware.targeting, generation))


def _keys(case: Case, recipe: Recipe | None) -> list[str | None]:
    if recipe is None:
        return [None, None]
    made = [
        getattr(recipe.quantizers(torch.device("cpu")), r) for r in _ROLES[case.options["product"]]
    ]
    # Delayed scaling's quantisers hold state, and store what current scaling's do.
    return [quantizer.key or Float8Quantizer(quantizer.format).key for quantizer in made]


def _tensors(operand: Scaled) -> list[Tensor]:
    return [tensor for tensor in operand if tensor is not None]
