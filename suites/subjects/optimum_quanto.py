"""optimum-quanto's 8-bit weights, unmodified: alone, and in the layers that it freezes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Quantized, declare_recipe
from quantcheck.suites.subjects.torchao import plain_linear

subject = quantcheck.Subject(
    "quanto", requires=["optimum.quanto"], expectations=Path(__file__).with_suffix(".toml")
)

_FP8 = {"format": "e4m3", "scale": "amax", "block": "row", "scale_dtype": "input"}
_INT8 = _FP8 | {"format": "int8", "range": (-128, 127)}

FP8 = declare_recipe("w8a16_fp8_quanto", input="unquantised", weight=_FP8)
INT8 = declare_recipe("w8a16_int8_quanto", input="unquantised", weight=_INT8)


def _qtype(case: Case) -> Any:
    from optimum import quanto

    return quanto.qint8 if case.recipe.weight.format.is_integer else quanto.qfloat8_e4m3fn


@subject.implements("quantize", recipes=[FP8, INT8], variants=["weight"])
def quantize(case: Case) -> Callable[[Tensor], Quantized]:
    from optimum import quanto

    if case.options["role"] == "input":
        raise quantcheck.Unsupported("this recipe quantises only weights")
    qtype, optimizer = _qtype(case), quanto.AbsmaxOptimizer()

    def call(x: Tensor) -> Quantized:
        weight = quanto.quantize_weight(x, qtype, 0, optimizer(x, qtype, 0), optimized=False)
        return Quantized(weight._data, weight._scale)

    return call


@subject.implements("linear", recipes=[FP8, INT8], variants=["float16"], weights="fixed")
def linear(case: Case) -> torch.nn.Module:
    from optimum import quanto

    model = torch.nn.Sequential(plain_linear(case))
    quanto.quantize(model, weights=_qtype(case))
    quanto.freeze(model)
    return model
