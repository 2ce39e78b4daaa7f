"""vLLM's Triton quantisers and GEMMs, unmodified."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, Scaled, declare_recipe

subject = quantcheck.Subject(
    "vllm", requires=["vllm"], expectations=Path(__file__).with_suffix(".toml")
)

FP8, FP8_BLOCK, INT8 = "w8a8_fp8 w8a8_fp8_block w8a8_int8".split()
_QUANTIZATION = "model_executor.layers.quantization"


def module(name: str) -> Any:
    """Without a GPU vLLM turns Triton off, unless it is told that the GPUs are only hidden."""
    hidden = {} if torch.cuda.is_available() else {"CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, hidden):
        importlib.import_module("vllm.triton_utils")
    return importlib.import_module(f"vllm.{name}")


@subject.implements("quantize", recipes=[FP8], variants=["float16"])
def per_token_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    """The form in torch's operators, which vLLM gives to Inductor by default."""
    config, utils = module("config"), module(f"{_QUANTIZATION}.utils.quant_utils")
    with config.set_current_vllm_config(config.VllmConfig(device_config=config.DeviceConfig("cpu"))):
        layer = module(f"{_QUANTIZATION}.input_quant_fp8").QuantFP8(
            static=False, group_shape=utils.GroupShape.PER_TOKEN
        )
    return lambda x: Quantized(*layer.forward_native(x))


@subject.implements("quantize", recipes=[FP8_BLOCK], variants=["float16"])
def per_group_fp8(case: Case) -> Callable[[Tensor], Quantized]:
    quantize = module(f"{_QUANTIZATION}.utils.fp8_utils").per_token_group_quant_fp8
    # Only rows with a gap between them go to the Triton kernel. The others go to one in CUDA.
    return lambda x: Quantized(*quantize(F.pad(x, (0, 16)).contiguous()[:, :-16], 128, use_ue8m0=False))


@subject.implements("quantize", recipes=[INT8], variants=["float16", "ragged"])
def per_token_int8(case: Case) -> Callable[[Tensor], Quantized]:
    quantize = module(f"{_QUANTIZATION}.utils.int8_utils").per_token_quant_int8
    return lambda x: Quantized(*quantize(x))


def row_gemm(case: Case, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """vLLM's and SGLang's kernels have the same signatures."""

    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        return product(a.data.contiguous(), b.data.contiguous().t(), a.scales, b.scales, case.dtype, bias)

    return call


def block_gemm(case: Case, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        y = product(a.data.contiguous(), b.data.contiguous(), a.scales, b.scales, [128, 128], case.dtype)
        return y if bias is None else y + bias

    return call


@subject.implements("gemm", recipes=["w8a8_fp8", "w8a8_int8"], variants=["ragged", "one_token", "long_sum"])
def scaled_mm(case: Case) -> Callable[..., Tensor]:
    kernels = module(f"{_QUANTIZATION}.compressed_tensors.triton_scaled_mm")
    return row_gemm(case, kernels.triton_scaled_mm)


@subject.implements("gemm", recipes=["w8a8_fp8_block"], variants=["ragged", "long_sum"], emulates=True)
def block_scaled_mm(case: Case) -> Callable[..., Tensor]:
    return block_gemm(case, module(f"{_QUANTIZATION}.utils.fp8_utils").w8a8_triton_block_scaled_mm)
