"""NVIDIA's Model Optimizer, unmodified: the tensors that it exports, and its calibrated layers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, declare_recipe
from quantcheck.suites.subjects.torchao import plain_linear

subject = quantcheck.Subject(
    "modelopt", requires=["modelopt"], expectations=Path(__file__).with_suffix(".toml")
)

_ROW = {"format": "e4m3", "scale": "amax", "block": "row"}
_EXPORTED = _ROW | {"scale_dtype": "input"}
_INT8 = _ROW | {"format": "int8"}
_MXFP4 = {"format": "e2m1", "scale": "mx_ceil", "block": (1, 32)}
_NVFP4 = {"format": "e2m1", "scale": "nvfp4", "block": (1, 16), "scale_floor": 2**-9}
_CALIBRATED = {"nan": "unspecified"}  # calibration asserts that there is none

FP8 = declare_recipe("w8a8_fp8_modelopt", input=_EXPORTED, weight=_EXPORTED)
FP8_BLOCK = declare_recipe(
    "w8a8_fp8_block_modelopt",
    input=_EXPORTED | {"block": (1, 128)},
    weight=_EXPORTED | {"block": (128, 128)},
)
MXFP4 = declare_recipe("w4a4_mxfp4_modelopt", input=_MXFP4, weight=_MXFP4)
NVFP4 = declare_recipe("w4a4_nvfp4_modelopt", input=_NVFP4, weight=_NVFP4)
FP8_LAYER = declare_recipe("w8a8_fp8_layer_modelopt", input=_ROW, weight=_ROW | _CALIBRATED)
INT8_LAYER = declare_recipe("w8a16_int8_modelopt", input="unquantised", weight=_INT8 | _CALIBRATED)


@subject.implements("quantize", recipes=[FP8, "w8a8_int8"], variants=["float16"])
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


@subject.implements("quantize", recipes=["mxfp8", MXFP4], variants=["float16"])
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
        return tensor.dequantize(
            torch.float32, scale=scales, double_scale=whole, block_sizes=blocks
        )

    return call


@subject.implements("linear", recipes=[FP8_LAYER, INT8_LAYER], weights="fixed", emulates=True)
def linear(case: Case) -> Any:
    import modelopt.torch.quantization as mtq

    is_integer = case.recipe.weight.format.is_integer
    config = mtq.INT8_WEIGHT_ONLY_CFG if is_integer else mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG
    return mtq.quantize(torch.nn.Sequential(plain_linear(case)), config)
