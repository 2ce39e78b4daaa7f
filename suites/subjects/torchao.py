"""torchao, unmodified. It is imported inside the builders, so that its absence is only a skip."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantcheck
from quantcheck.suites.subjects import torchao_ranks

subject = quantcheck.Subject(
    "torchao", requires=["torchao"], expectations=Path(__file__).with_suffix(".toml")
)

FLOAT8 = {"fp8_current": "tensorwise", "fp8_rowwise": "rowwise"}
_MX = {"mxfp8": "RCEIL", "mxfp8_floor": "FLOOR"}
_SHAPES = ("float32", "ragged", "one_block")
_ROLES = ("weight", "grad_output", "columnwise")

Builder = Callable[[quantcheck.Case], Callable[..., Any]]


def _implements(
    op: str, *variants: str, on_ranks: Sequence[str] = ()
) -> Callable[[Builder], Builder]:
    """In all four training recipes. torchao's MX code takes no float16."""
    usual = (*_SHAPES, "no_bias", "frozen_weight", "no_input_grad", "inference", *variants)

    def register(build: Builder) -> Builder:
        float8 = (*usual, "float16", "autocast", *on_ranks)
        subject.implements(op, recipes=FLOAT8, variants=float8, emulates=True)(build)
        return subject.implements(op, recipes=_MX, variants=usual, emulates=True)(build)

    return register


@_implements("linear", "saved_memory", on_ranks=torchao_ranks.VARIANTS)
def linear(case: quantcheck.Case) -> Any:
    if case.mesh is not None:
        return torchao_ranks.linear(case, replace(_float8_config(case), emulate=not case.native))
    return _linear(case, "{}")


@_implements("layernorm_linear", "rmsnorm")
def layernorm_linear(case: quantcheck.Case) -> torch.nn.Module:
    return torch.nn.Sequential(_norm(case), _linear(case, "{}"))


@_implements("layernorm_mlp", "rmsnorm", "swiglu")
def layernorm_mlp(case: quantcheck.Case) -> Callable[[Tensor], Tensor]:
    norm, fc1, fc2 = _norm(case), _linear(case, "fc1_{}"), _linear(case, "fc2_{}")

    def call(x: Tensor) -> Any:
        hidden = fc1(norm(x))
        if case.options["activation"] == "gelu":
            return fc2(F.gelu(hidden, approximate="tanh"))
        u, v = hidden.chunk(2, dim=-1)
        return fc2(F.silu(u) * v)

    return call


@subject.implements(
    "grouped_linear",
    recipes=_MX,
    variants=(
        "no_bias",
        "frozen_weight",
        "no_input_grad",
        "inference",
        "one_expert",
        "many_experts",
    ),
    emulates=True,
)
def grouped_linear(case: quantcheck.Case) -> Callable[[Tensor, Tensor], Tensor]:
    from torchao.prototype.moe_training.mxfp8_grouped_mm import _to_mxfp8_then_scaled_grouped_mm

    return grouped(case, functools.partial(_to_mxfp8_then_scaled_grouped_mm, **_mx_settings(case)))


def grouped(case: quantcheck.Case, product: Callable[..., Any]) -> Callable[[Tensor, Tensor], Any]:
    """`product` takes the rows, the stacked and transposed weights, and the groups' ends."""
    experts = range(case.options["num_gemms"])
    weights: list[Tensor] = [case.params[f"weight{index}"] for index in experts]
    biases: list[Tensor] = [case.params[f"bias{i}"] for i in experts if case.options["bias"]]

    def call(x: Tensor, m_splits: Tensor) -> Any:
        ends = m_splits.cumsum(0, dtype=torch.int32)
        y = product(x, torch.stack(weights).mT, ends)
        if not biases:
            return y
        rows = torch.arange(len(x), device=x.device, dtype=torch.int32)
        # In float32, since the gradient of a gather is summed in its own dtype.
        return y + torch.stack(biases).float()[torch.bucketize(rows, ends, right=True)].to(y.dtype)

    return call


@subject.implements("quantize", recipes=FLOAT8, variants=(*_SHAPES, "float16", *_ROLES))
def float8_quantize(case: quantcheck.Case) -> Callable[[Tensor], object]:
    from torchao.float8.float8_scaling_utils import (
        get_maybe_axiswise_dim,
        hp_tensor_to_float8_dynamic,
    )
    from torchao.float8.float8_training_tensor import LinearMMConfig

    config = _float8_config(case)
    cast = getattr(config, f"cast_config_{case.options['role']}")
    dim = get_maybe_axiswise_dim(0 if case.options["columnwise"] else -1, cast.scaling_granularity)
    mm_config = LinearMMConfig()

    def call(x: Tensor) -> quantcheck.Quantized:
        quantized = hp_tensor_to_float8_dynamic(
            x,
            cast.target_dtype,
            mm_config,
            scaling_granularity=cast.scaling_granularity,
            axiswise_dim=dim,
            round_scales_to_power_of_2=config.round_scales_to_power_of_2,
        )
        return quantcheck.Quantized(quantized._data, quantized._scale.reciprocal())

    return call


@subject.implements("quantize", recipes=_MX, variants=(*_SHAPES, *_ROLES))
def mx_quantize(case: quantcheck.Case) -> Callable[[Tensor], object]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    mode = _mx_mode(case)
    return _along_blocks(case, lambda x: to_mx(x, torch.float8_e4m3fn, 32, mode))


@subject.implements(
    "quantize", recipes=["nvfp4_torchao"], variants=(*_SHAPES, "weight", "columnwise")
)
def nvfp4_quantize(case: quantcheck.Case) -> Callable[[Tensor], object]:
    from torchao.prototype.mx_formats import nvfp4_tensor

    def scales_and_data(x: Tensor) -> Any:
        tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        return nvfp4_tensor.nvfp4_quantize(x, 16, tensor_scale)

    return _along_blocks(case, scales_and_data)


def _along_blocks(
    case: quantcheck.Case, scales_and_data: Callable[[Tensor], Any]
) -> Callable[[Tensor], object]:
    def rowwise(x: Tensor) -> quantcheck.Quantized:
        scales, data = scales_and_data(x)
        return quantcheck.Quantized(data, scales)

    def columnwise(x: Tensor) -> quantcheck.Quantized:
        scales, data = scales_and_data(x.t().contiguous())
        return quantcheck.Quantized(data.t(), scales.t())

    return columnwise if case.options["columnwise"] else rowwise


def _float8_config(case: quantcheck.Case) -> Any:
    from torchao.float8 import Float8LinearConfig

    config = Float8LinearConfig.from_recipe_name(FLOAT8[case.recipe.name])
    if not case.recipe.input.format.is_fnuz:
        return config
    # torchao chooses these when it is imported on such a GPU.
    fnuz = {torch.float8_e4m3fn: torch.float8_e4m3fnuz, torch.float8_e5m2: torch.float8_e5m2fnuz}
    casts = {name: cast for name, cast in vars(config).items() if name.startswith("cast_config")}
    return replace(
        config,
        **{
            name: replace(cast, target_dtype=fnuz.get(cast.target_dtype, cast.target_dtype))
            for name, cast in casts.items()
        },
    )


def _mx_mode(case: quantcheck.Case) -> Any:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode

    return ScaleCalculationMode[_MX[case.recipe.name]]


def _mx_settings(case: quantcheck.Case) -> dict[str, Any]:
    if case.native and case.dtype != torch.bfloat16:
        raise quantcheck.Unsupported("torchao's MXFP8 kernels take only bfloat16")
    return {"kernel_preference": kernel_preference(case), "scale_calculation_mode": _mx_mode(case)}


def kernel_preference(case: quantcheck.Case) -> Any:
    from torchao.quantization.quantize_.common import KernelPreference

    return KernelPreference.AUTO if case.native else KernelPreference.EMULATED


def plain_linear(case: quantcheck.Case) -> torch.nn.Linear:
    """For torchao to convert."""
    weight = case.params["weight"]
    layer = torch.nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.register_parameter("weight", weight)
    layer.register_parameter("bias", case.params.get("bias"))
    return layer


def _linear(case: quantcheck.Case, names: str) -> torch.nn.Module:
    """`names` gives its parameters' names in the case, with a place for "weight" or "bias"."""
    from torchao.float8.float8_linear import Float8Linear

    if case.recipe.name in _MX:
        from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

        kind, settings = MXFP8Linear, _mx_settings(case)
    else:
        config = replace(_float8_config(case), emulate=not case.native)
        kind, settings = Float8Linear, {"config": config}
    weight, bias = case.params[names.format("weight")], case.params.get(names.format("bias"))
    out_features, in_features = weight.shape
    layer: torch.nn.Module = kind(in_features, out_features, device="meta", **settings)
    layer.register_parameter("weight", weight)
    layer.register_parameter("bias", bias)
    return layer


def _norm(case: quantcheck.Case) -> torch.nn.Module:
    weight = case.params["layer_norm_weight"]
    kind = getattr(torch.nn, case.options["normalization"])
    norm: torch.nn.Module = kind(len(weight), eps=case.options["eps"], device="meta")
    norm.register_parameter("weight", weight)
    norm.register_parameter("bias", case.params.get("layer_norm_bias"))
    return norm
