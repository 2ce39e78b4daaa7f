"""torchao's blockwise FP8 training, its MoE weight wrappers and its QAT layers, unmodified."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from harness.spec.declaring import CastData
from quantcheck import Case, declare_recipe
from suites.subjects.torchao_inference import FP8_ROW, MXFP4, MXFP8

subject = quantcheck.Subject(
    "torchao_prototypes", requires=["torchao"], expectations=Path(__file__).with_suffix(".toml")
)

_BLOCK: CastData = {"format": "e4m3", "scale": "amax", "block": (1, 128)}
BLOCKWISE = declare_recipe(
    "fp8_block_amax", input=_BLOCK, weight=_BLOCK | {"block": (128, 128)}, grad_output=_BLOCK
)


def _plus_bias(case: Case, product: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Any]:
    weight, bias = case.params["weight"], case.params["bias"]
    return lambda x: product(x, weight) + bias


@subject.implements("linear", recipes=[BLOCKWISE], emulates=True)
def blockwise_linear(case: Case) -> Callable[[Tensor], Any]:
    """`Float8BlockwiseLinear` is this function, behind a test for a GPU."""
    from torchao.prototype.blockwise_fp8_training.linear import fp8_blockwise_mm

    return _plus_bias(case, lambda x, w: fp8_blockwise_mm.apply(x, w, 128, x.dtype, True))


@subject.implements("quantize", recipes=[BLOCKWISE], variants=["weight", "columnwise"])
def blockwise_quantize(case: Case) -> Callable[[Tensor], Any]:
    from torchao.prototype.blockwise_fp8_training import kernels

    quantize = kernels.triton_fp8_blockwise_act_quant_lhs
    if case.options["columnwise"]:
        quantize = kernels.triton_fp8_blockwise_act_quant_rhs
    elif case.options["role"] == "weight":
        quantize = kernels.triton_fp8_blockwise_weight_quant_rhs
    return lambda x: quantcheck.Quantized(*quantize(x, 128))


@subject.implements("linear", recipes=[MXFP8, MXFP4], emulates=True)
def mx_qat(case: Case) -> Callable[[Tensor], Any]:
    from torchao.prototype.qat.mx import MXFakeQuantizeConfig, MXFakeQuantizedLinear

    config = MXFakeQuantizeConfig(getattr(torch, case.recipe.input.format.torch_name))
    weight = case.params["weight"]
    layer: Any = MXFakeQuantizedLinear(*weight.shape[::-1], True, config, config, device="meta")
    layer.weight, layer.bias = weight, case.params["bias"]
    return layer


@subject.implements("linear", recipes=[FP8_ROW], emulates=True)
def float8_qat(case: Case) -> Callable[[Tensor], Any]:
    from torchao.quantization.qat import FakeQuantizedLinear, Float8FakeQuantizeConfig

    config, weight = Float8FakeQuantizeConfig(), case.params["weight"]
    layer: Any = FakeQuantizedLinear(*weight.shape[::-1], True, config, config, device="meta")
    layer.weight, layer.bias = weight, case.params["bias"]
    return layer
