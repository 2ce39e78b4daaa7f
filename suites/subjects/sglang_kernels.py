"""SGLang's Triton quantisers and GEMMs, unmodified."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, declare_recipe
from quantcheck.suites.subjects.vllm_kernels import block_gemm, row_gemm

subject = quantcheck.Subject(
    "sglang", requires=["sglang"], expectations=Path(__file__).with_suffix(".toml")
)

_GROUP = {"format": "int8", "scale": "amax", "block": (1, 128)}
FP8_BLOCK, INT8, FP8_STATIC = "w8a8_fp8_block w8a8_int8 fp8_static".split()
INT8_BLOCK = declare_recipe("w8a8_int8_block", input=_GROUP, weight=_GROUP | {"block": (128, 128)})


@subject.implements("quantize", recipes=[FP8_BLOCK], variants=["weight"])
def block_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    from sglang.kernels.ops.quantization import fp8_kernel

    if case.options["role"] == "weight":
        return lambda x: Quantized(*fp8_kernel.block_quant_fp8(x, (128, 128)))
    # On an NVIDIA GPU, its public name leads to a kernel in CUDA instead.
    return lambda x: Quantized(*fp8_kernel._per_token_group_quant_8bit_raw(x.contiguous(), 128))


@subject.implements("quantize", recipes=[FP8_STATIC])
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


@subject.implements("gemm", recipes=["w8a8_fp8_block", INT8_BLOCK], variants=["ragged"], emulates=True)
def block_scaled_mm(case: Case) -> Callable[..., Tensor]:
    from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton
    from sglang.kernels.ops.gemm.int8_kernel import w8a8_block_int8_matmul

    is_integer = case.recipe.input.format.is_integer
    return block_gemm(case, w8a8_block_int8_matmul if is_integer else w8a8_block_fp8_matmul_triton)
