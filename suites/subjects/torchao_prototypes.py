"""torchao's blockwise and uncompiled FP8 training, MoE layers and QAT, unmodified."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantcheck
from quantcheck import Case, declare_recipe
from quantcheck.suites.subjects.pytorch_kernels import require_gemm, require_grouped_gemm
from quantcheck.suites.subjects.torchao import FLOAT8, grouped, kernel_preference, plain_linear
from quantcheck.suites.subjects.torchao_inference import FP8_ROW, MXFP4, MXFP8

subject = quantcheck.Subject(
    "torchao_prototypes", requires=["torchao"], expectations=Path(__file__).with_suffix(".toml")
)

_BLOCK = {"format": "e4m3", "scale": "amax", "block": (1, 128)}
BLOCKWISE = declare_recipe(
    "fp8_block_amax", input=_BLOCK, weight=_BLOCK | {"block": (128, 128)}, grad_output=_BLOCK
)
NO_COMPILE = declare_recipe(
    "fp8_nocompile",
    input={"format": "e4m3", "scale": "amax"},
    weight={"format": "e4m3", "scale": "amax"},
    grad_output={"format": "e5m2", "scale": "amax"},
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


@subject.implements("linear", recipes=[NO_COMPILE], variants=["no_bias"], emulates=True)
def no_compile_linear(case: Case) -> Any:
    from torchao.float8 import Float8LinearConfig
    from torchao.prototype.float8nocompile.float8nocompile_linear import Float8LinearNoCompile

    config = Float8LinearConfig(emulate=not case.native)
    return Float8LinearNoCompile.from_float(plain_linear(case), config)


@subject.implements("quantize", recipes=[NO_COMPILE], variants=["ragged", "grad_output"])
def no_compile_quantize(case: Case) -> Callable[[Tensor], Any]:
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.prototype.float8nocompile.kernels.fp8_dynamic_tensorwise import hp_to_fp8_row_major

    dtype = getattr(torch, getattr(case.recipe, case.options["role"]).format.torch_name)

    def call(x: Tensor) -> quantcheck.Quantized:
        quantized = hp_to_fp8_row_major(x, dtype, LinearMMConfig())
        return quantcheck.Quantized(quantized._data, quantized._scale.reciprocal())

    return call


@subject.implements("linear", recipes=FLOAT8, variants=["no_bias"])
@subject.implements("linear", recipes=["mxfp8"], variants=["no_bias"], emulates=True)
def wrapped_weight(case: Case) -> quantcheck.Hooked:
    """The weight subclasses that `quantize_` puts into a mixture of experts."""
    from torchao.prototype.moe_training import config, tensor

    weight, bias = case.params["weight"], case.params.get("bias")
    if case.recipe.name == "mxfp8":
        kind = tensor.MXFP8TrainingWeightWrapperTensor
        settings = config.MXFP8TrainingOpConfig(kernel_preference(case))
    else:
        require_gemm(case, case.recipe.name)
        kind = tensor.Float8TrainingWeightWrapperTensor
        settings = config.Float8TrainingOpConfig(float8_linear_recipe=FLOAT8[case.recipe.name])
    wrapped = torch.nn.Parameter(kind(weight.detach(), settings))

    def hand_over() -> None:
        weight.grad, wrapped.grad = getattr(wrapped.grad, "_data", wrapped.grad), None

    return quantcheck.Hooked(lambda x: F.linear(x, wrapped, bias), after_backward=hand_over)


@subject.implements("linear", recipes=["mxfp8_floor"])
def mx_linear_in_triton(case: Case) -> Callable[[Tensor], Any]:
    """`MXFP8Linear`'s function, with its Triton cast of columns in place of the one in CUDA."""
    require_gemm(case, case.recipe.name)
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config

    formats = [torch.float8_e4m3fn] * 3
    casts = config.MXFP8Dim0CastKernelChoice.TRITON, config.MXFP8Dim1CastKernelChoice.TRITON
    settings = *formats, 32, kernel_preference(case), *casts, config.ScaleCalculationMode.FLOOR

    def padded(matrix: Tensor) -> Tensor:
        """That cast takes only whole tiles, and zeros change no scale."""
        return F.pad(matrix, (0, -matrix.shape[1] % 128, 0, -len(matrix) % 128))

    def product(x: Tensor, weight: Tensor) -> Any:
        rows = x.flatten(0, -2)
        y = mx_mm.apply(padded(rows), padded(weight), *settings, False)
        return y[: len(rows), : len(weight)].unflatten(0, x.shape[:-1])

    return _plus_bias(case, product)


@subject.implements("grouped_linear", recipes=["fp8_rowwise"], variants=["no_bias"])
def float8_grouped_linear(case: Case) -> Callable[[Tensor, Tensor], Any]:
    require_grouped_gemm(case)
    from torchao.prototype.moe_training.fp8_grouped_mm import _to_fp8_rowwise_then_scaled_grouped_mm

    # Its default is to pad the groups, which it then refuses to do.
    product = functools.partial(
        _to_fp8_rowwise_then_scaled_grouped_mm,
        float8_dtype=getattr(torch, case.recipe.input.format.torch_name),
        pad_token_groups_for_grouped_mm=False,
    )
    return grouped(case, product)


@subject.implements("linear", recipes=[MXFP8, MXFP4], emulates=True)
def mx_qat(case: Case) -> Any:
    from torchao.prototype.qat.mx import MXFakeQuantizeConfig, MXFakeQuantizedLinear

    config = MXFakeQuantizeConfig(getattr(torch, case.recipe.input.format.torch_name))
    weight = case.params["weight"]
    layer: Any = MXFakeQuantizedLinear(*weight.shape[::-1], True, config, config, device="meta")
    layer.weight, layer.bias = weight, case.params["bias"]
    return layer


@subject.implements("linear", recipes=[FP8_ROW], emulates=True)
def float8_qat(case: Case) -> Any:
    from torchao.quantization.qat import FakeQuantizedLinear, Float8FakeQuantizeConfig

    config, weight = Float8FakeQuantizeConfig(), case.params["weight"]
    layer: Any = FakeQuantizedLinear(*weight.shape[::-1], True, config, config, device="meta")
    layer.weight, layer.bias = weight, case.params["bias"]
    return layer
