"""vLLM's Triton kernels and its fusion passes, unmodified."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, Scaled, declare_recipe
from quantcheck.suites.subjects import vllm_fusions, vllm_layers
from quantcheck.suites.subjects.vllm_modules import QUANTIZATION, fp8_quantizer, module
from quantcheck.suites.subjects.vllm_operators import GROUP_FLOOR

subject = quantcheck.Subject(
    "vllm", requires=["vllm"], expectations=Path(__file__).with_suffix(".toml")
)

_ROW = {"format": "e4m3", "scale": "amax", "block": "row"}
_GROUP = _ROW | {"block": (1, 128), "amax_floor": GROUP_FLOOR}
_SQUARE = _ROW | {"block": (128, 128)}
_POWER_OF_TWO = {"scale": "power_of_two"}
_INT8 = _ROW | {"format": "int8"}
_ROUND = {"ties": "away", "nan": "unspecified"}  # as C's `round`, into a format with no NaN
_IN_A_CACHE = {"scale_floor": 1e-6}

FP8 = declare_recipe("w8a8_fp8_vllm", input=_ROW | {"scale_floor": 1 / (448 * 512)}, weight=_ROW)
FP8_BLOCK = declare_recipe("w8a8_fp8_block_vllm", input=_GROUP, weight=_SQUARE)
FP8_UE8M0 = declare_recipe(
    "w8a8_fp8_ue8m0_vllm", input=_GROUP | _POWER_OF_TWO, weight=_SQUARE | _POWER_OF_TWO
)
INT8 = declare_recipe("w8a8_int8_vllm", input=_INT8 | _ROUND | {"amax_floor": 1e-10}, weight=_INT8)
FP8_CACHE = declare_recipe("fp8_cache_vllm", input=_ROW | _IN_A_CACHE, weight=_ROW)
INT8_CACHE = declare_recipe("int8_cache_vllm", input=_INT8 | _ROUND | _IN_A_CACHE, weight=_INT8)


@subject.implements("quantize", recipes=[FP8], variants=["float16"])
def per_token_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    """The form in torch's operators, which vLLM gives to Inductor by default."""
    layer = fp8_quantizer(static=False)
    return lambda x: Quantized(*layer.forward_native(x))


@subject.implements("quantize", recipes=[FP8_BLOCK], variants=["float16"])
def per_group_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    quantize = module(f"{QUANTIZATION}.utils.fp8_utils").per_token_group_quant_fp8
    # Only rows with a gap between them go to the Triton kernel. The others go to one in CUDA.
    return lambda x: Quantized(
        *quantize(F.pad(x, (0, 16)).contiguous()[:, :-16], 128, use_ue8m0=False)
    )


@subject.implements("quantize", recipes=[INT8], variants=["float16", "ragged"])
def per_token_int8(case: Case) -> Callable[[Tensor], Quantized]:
    quantize = module(f"{QUANTIZATION}.utils.int8_utils").per_token_quant_int8
    return lambda x: Quantized(*quantize(x))


def row_gemm(case: Case, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """vLLM's and SGLang's kernels have the same signatures."""

    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        return product(
            a.data.contiguous(), b.data.contiguous().t(), a.scales, b.scales, case.dtype, bias
        )

    return call


def block_gemm(case: Case, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        y = product(
            a.data.contiguous(), b.data.contiguous(), a.scales, b.scales, [128, 128], case.dtype
        )
        return y if bias is None else y + bias

    return call


@subject.implements(
    "gemm", recipes=["w8a8_fp8", "w8a8_int8"], variants=["ragged", "one_token", "long_sum"]
)
def scaled_mm(case: Case) -> Callable[..., Tensor]:
    kernels = module(f"{QUANTIZATION}.compressed_tensors.triton_scaled_mm")
    return row_gemm(case, kernels.triton_scaled_mm)


@subject.implements(
    "gemm", recipes=["w8a8_fp8_block"], variants=["ragged", "long_sum"], emulates=True
)
def block_scaled_mm(case: Case) -> Callable[..., Tensor]:
    """Through the custom op in which vLLM hides its search for tuned tiles from the compiler."""
    module("model_executor.kernels.linear.fp8.triton")
    return block_gemm(case, torch.ops.vllm.w8a8_triton_block_scaled_mm_func)


@subject.implements("activation_quant", recipes=[FP8], variants=["float16"])
def silu_mul_per_token(case: Case) -> Callable[[Tensor], Quantized]:
    kernel = module("model_executor.layers.fused_moe.silu_mul_token_quant").silu_mul_token_quant
    return lambda x: Quantized(*kernel(x.contiguous()))


@subject.implements("activation_quant", recipes=[FP8_BLOCK])
def silu_mul_per_group(case: Case) -> Callable[[Tensor], Quantized]:
    kernel = module(f"{QUANTIZATION}.utils.fp8_utils").silu_mul_per_token_group_quant_fp8_colmajor

    def call(x: Tensor) -> Quantized:
        padded = F.pad(x, (0, 0, 0, -len(x) % 128)).contiguous()  # as its experts' rows are
        return Quantized(*(each[: len(x)] for each in kernel(padded, use_ue8m0=False)))

    return call


_NEAR_MISSES = ["second_user", "gain_between"]
subject.implements(
    "norm_quant",
    recipes=["fp8_static", FP8, FP8_BLOCK, FP8_UE8M0],
    variants=["residual", *_NEAR_MISSES],
)(vllm_fusions.norm_quant)
subject.implements("activation_quant", recipes=["fp8_static"], variants=_NEAR_MISSES)(
    vllm_fusions.activation_quant
)
subject.implements(
    "paged_attention",
    recipes=["fp8_static", "bf16", FP8_CACHE, INT8_CACHE],
    variants=[
        *("prefill", "decode", "mixed", "shared_pages", "scattered_pages", "padded"),
        *("sliding_window", "sinks", "soft_cap", "fp8_queries"),
    ],
)(vllm_layers.paged_attention)
subject.implements(
    "moe",
    recipes=[FP8_BLOCK, FP8, INT8, "fp8_static", "bf16"],
    variants=["one_token", "top_1"],
    emulates=True,
)(vllm_layers.moe)
