"""NVIDIA's Model Optimizer, unmodified: the tensors that it exports, and its calibrated layers."""

from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, declare_recipe
from quantcheck.suites.subjects.torchao import plain_linear

subject = quantcheck.Subject(
    "modelopt", requires=["modelopt"], expectations=Path(__file__).with_suffix(".toml")
)

_NVFP4 = {"format": "e2m1", "scale": "nvfp4", "block": (1, 16)}
_INT8 = {"format": "int8", "scale": "amax", "block": "row"}
FP8, FP8_BLOCK, INT8, MXFP8, MXFP4, NVFP4_WEIGHTS = "w8a8_fp8 w8a8_fp8_block w8a8_int8 mxfp8 w4a4_mxfp4 w4a16_nvfp4".split()
FP8_LAYER = FP8
NVFP4 = declare_recipe("w4a4_nvfp4", input=_NVFP4, weight=_NVFP4)
INT8_WEIGHTS = declare_recipe("w8a16_int8", input="unquantised", weight=_INT8)

_CONFIGS = MappingProxyType(
    {
        "e4m3": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "int8": "INT8_WEIGHT_ONLY_CFG",
        "e2m1": "W4A16_NVFP4_CFG",
    }
)


@subject.implements("quantize", recipes=[FP8, INT8], variants=["float16"])
@subject.implements("quantize", recipes=[FP8_BLOCK], variants=["weight"])
def eight_bits(case: Case) -> Callable[[Tensor], Quantized]:
    from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor

    cast = case.recipe.casts[case.options["role"]]
    kind = INT8QTensor if cast.format.is_integer else FP8QTensor
    rows, columns = cast.block
    grouping = {"block_sizes": {-2: rows, -1: columns}} if columns == 128 else {"axis": 0}

    def call(x: Tensor) -> Quantized:
        tensor, scales = kind.quantize(x, **grouping)
        return Quantized(tensor._quantized_data, scales)

    return call


@subject.implements("quantize", recipes=[MXFP8, MXFP4], variants=["float16"])
def microscaled(case: Case) -> Callable[[Tensor], Quantized]:
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor

    is_fp4 = case.recipe.input.format.bits == 4

    def call(x: Tensor) -> Quantized:
        x = x.contiguous()  # it takes views of its input
        tensor, scales = MXFP4QTensor.quantize(x, 32) if is_fp4 else MXFP8QTensor.quantize(x)
        return Quantized(tensor._quantized_data, scales)

    return call


@subject.implements("quantize", recipes=[NVFP4], variants=["float16"])
def nvfp4(case: Case) -> Callable[[Tensor], Any]:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def call(x: Tensor) -> Any:
        tensor, scales, whole = NVFP4QTensor.quantize(x.contiguous(), 16)
        blocks = {-1: 16}
        return tensor.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes=blocks)

    return call


@subject.implements(
    "linear", recipes=[FP8_LAYER, INT8_WEIGHTS, NVFP4_WEIGHTS], weights="fixed", emulates=True
)
def linear(case: Case) -> Any:
    import modelopt.torch.quantization as mtq

    name = case.recipe.weight.format.name
    if name == "e2m1" and case.device.type != "cuda":
        raise quantcheck.Unsupported("its NVFP4 fake quantiser needs a GPU")
    return mtq.quantize(torch.nn.Sequential(plain_linear(case)), getattr(mtq, _CONFIGS[name]))
