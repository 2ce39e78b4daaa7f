"""SGLang's Triton quantisers, fused quantisers and GEMMs, unmodified."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, declare_recipe
from quantcheck.suites.subjects.vllm_kernels import block_gemm, row_gemm

subject = quantcheck.Subject(
    "sglang", requires=["sglang"], expectations=Path(__file__).with_suffix(".toml")
)

_FLOOR = {"amax_floor": 1e-10}
_FP8 = {"format": "e4m3", "scale": "amax", "block": (1, 128)}
_E8M0 = _FP8 | {"scale": "mx_ceil"}
_INT8 = {"format": "int8", "scale": "amax", "block": "row"}
_OF_INT8 = _FLOOR | {"nan": "unspecified"}  # the format has no code for it
_SQUARE = {"block": (128, 128)}

FP8_BLOCK = declare_recipe(
    "w8a8_fp8_block_sglang", input=_FP8 | _FLOOR, weight=_FP8 | _FLOOR | _SQUARE
)
FP8_E8M0 = declare_recipe("w8a8_fp8_e8m0", input=_E8M0, weight=_E8M0 | _SQUARE)
INT8 = declare_recipe("w8a8_int8_sglang", input=_INT8 | _OF_INT8 | {"ties": "away"}, weight=_INT8)
INT8_BLOCK = declare_recipe(
    "w8a8_int8_block_sglang", input=_INT8 | _OF_INT8 | {"block": (1, 128)}, weight=_INT8 | _SQUARE
)


@subject.implements("quantize", recipes=[FP8_BLOCK], variants=["weight"])
def block_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.quantization import fp8_kernel

    if case.options["role"] == "weight":
        return lambda x: Quantized(*fp8_kernel.block_quant_fp8(x, (128, 128)))
    # On an NVIDIA GPU, its public name leads to a kernel in CUDA instead.
    return lambda x: Quantized(*fp8_kernel._per_token_group_quant_8bit_raw(x.contiguous(), 128))


@subject.implements("quantize", recipes=["fp8_static"])
def static_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.quantization.fp8_kernel import static_quant_fp8

    return lambda x: Quantized(*static_quant_fp8(x.contiguous(), case.scales["input"]))


@subject.implements("quantize", recipes=[INT8], variants=["ragged"])
def per_token_int8(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.quantization.int8_kernel import per_token_quant_int8

    return lambda x: Quantized(*per_token_quant_int8(x.contiguous()))


@subject.implements("quantize", recipes=[INT8_BLOCK])
def per_group_int8(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.quantization.int8_kernel import per_token_group_quant_int8

    return lambda x: Quantized(*per_token_group_quant_int8(x.contiguous(), 128))


@subject.implements("gemm", recipes=["w8a8_fp8"], variants=["ragged", "long_sum"])
def scaled_mm(case: Case) -> Callable[..., Tensor]:
    from sglang.kernels.ops.gemm.fp8_kernel import triton_scaled_mm

    return row_gemm(case, triton_scaled_mm)


@subject.implements(
    "gemm", recipes=["w8a8_fp8_block", INT8_BLOCK], variants=["ragged"], emulates=True
)
def block_scaled_mm(case: Case) -> Callable[..., Tensor]:
    from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton
    from sglang.kernels.ops.gemm.int8_kernel import w8a8_block_int8_matmul

    if not torch.cuda.is_available():
        raise quantcheck.Unsupported("SGLang looks its tiles up by the GPU's name")
    is_integer = case.recipe.input.format.is_integer
    return block_gemm(case, w8a8_block_int8_matmul if is_integer else w8a8_block_fp8_matmul_triton)


@subject.implements("activation_quant", recipes=[FP8_BLOCK])
def silu_mul_per_group(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.activation.silu_mul_fp8_group_quant import silu_mul_fp8_group_quant

    return lambda x: Quantized(*silu_mul_fp8_group_quant(x.contiguous(), transpose_scale=False))


@subject.implements("norm_quant", recipes=[FP8_E8M0], variants=["second_user"])
def rmsnorm_per_group(case: Case) -> Callable[[Tensor], Any]:
    from sglang.kernels.ops.layernorm.rmsnorm_fp8_e8m0 import rmsnorm_fp8_e8m0_quant

    def call(x: Tensor) -> Any:
        weight, eps = case.params["weight"], case.options["eps"]
        (codes, by_column), y = rmsnorm_fp8_e8m0_quant(x.contiguous(), weight, eps)
        quantised = Quantized(codes, by_column.view(-1, len(x)).t())
        return (quantised, y) if case.options["unquantised"] else quantised

    return call
