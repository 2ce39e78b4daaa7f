"""Swapping a Llama's linear layers and experts for torchao's FP8 ones, or for ours in NVFP4."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.llama.feed_forward import Experts
from quantcheck.reference_impl.llama.model import Llama
from quantcheck.reference_impl.llama.nvfp4 import NVFP4Linear
from quantcheck.reference_impl.passes.training.provenance import Quantization
from quantcheck.reference_impl.quantizers.base import Scaling
from quantcheck.reference_impl.recipes import NVFP4BlockScaling

_FLOAT8 = {"fp8_current": "tensorwise", "fp8_rowwise": "rowwise"}
RECIPES = (*_FLOAT8, "mxfp8")
_FNUZ = dict(zip((torch.float8_e4m3fn, torch.float8_e5m2), hardware.FNUZ_DTYPES, strict=True))


def convert_to_fp8(model: Llama, recipe: str, *, emulate: bool | None = None) -> Llama:
    """In place, keeping the parameters. The head and the routers stay as they are.

    By default a layer is emulated where its device has no GEMM for the recipe.
    """
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, not {recipe!r}")
    device = next(model.parameters()).device
    fnuz = hardware.uses_fnuz(device)
    dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    if emulate is None:
        scaling = Scaling.MX if recipe == "mxfp8" else Scaling.TENSOR
        emulate = not hardware.has_native_gemm(device, scaling, dtype)
    if model.config.experts and recipe != "mxfp8" and (emulate or recipe != "fp8_rowwise"):
        how = "emulated " if emulate else ""
        raise ValueError(f"torchao has no grouped GEMM for {how}{recipe}: use mxfp8")
    for name, module in list(model.layers.named_modules()):
        if type(module) is nn.Linear:
            model.layers.set_submodule(name, _linear(module, recipe, emulate, fnuz))
        elif type(module) is Experts:
            experts = MXFP8Experts(module) if recipe == "mxfp8" else None
            model.layers.set_submodule(name, experts or Float8Experts(module, dtype))
    return model


def convert_to_nvfp4(
    model: Llama, recipe: NVFP4BlockScaling | None = None, *, emulate: bool | None = None
) -> Llama:
    """As `convert_to_fp8`, for a dense model."""
    if model.config.experts:
        raise ValueError("the experts have no grouped GEMM in NVFP4: use mxfp8")
    if emulate is None:
        device = next(model.parameters()).device
        emulate = not hardware.has_native_gemm(device, Scaling.NVFP4, torch.uint8)
    for name, module in list(model.layers.named_modules()):
        if type(module) is nn.Linear:
            layer = NVFP4Linear(module, recipe or NVFP4BlockScaling(), emulate=emulate)
            model.layers.set_submodule(name, layer)
    return model


class Float8Experts(nn.Module):
    def __init__(self, plain: Experts, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.fp8_dtype = plain.weight, dtype
        self.quantization = Quantization("float8_grouped_experts", emulated=False)

    def forward(self, x: Tensor, ends: Tensor) -> Any:
        from torchao.prototype.moe_training import fp8_grouped_mm

        return fp8_grouped_mm._to_fp8_rowwise_then_scaled_grouped_mm(
            x, self.weight.mT, ends, x.dtype, self.fp8_dtype, pad_token_groups_for_grouped_mm=False
        )


class MXFP8Experts(nn.Module):
    """Always emulated: torchao's Blackwell kernels need groups of 128 rows, and ours have 32."""

    def __init__(self, plain: Experts) -> None:
        super().__init__()
        self.weight, self.kernels = plain.weight, _kernels(emulate=True)
        self.quantization = Quantization("mxfp8_grouped_experts", emulated=True)

    def forward(self, x: Tensor, ends: Tensor) -> Any:
        from torchao.prototype.moe_training import mxfp8_grouped_mm

        return mxfp8_grouped_mm._to_mxfp8_then_scaled_grouped_mm(
            x, self.weight.mT, ends, out_dtype=x.dtype, kernel_preference=self.kernels
        )


def _linear(plain: nn.Linear, recipe: str, emulate: bool, fnuz: bool) -> nn.Module:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    layer: nn.Module
    if recipe == "mxfp8":
        from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

        sizes = plain.in_features, plain.out_features
        layer = MXFP8Linear(*sizes, bias=False, device="meta", kernel_preference=_kernels(emulate))
        layer.weight, layer.bias = plain.weight, plain.bias
        return layer
    config = Float8LinearConfig.from_recipe_name(_FLOAT8[recipe])
    # torchao picks its formats on import, for the GPU that it then sees.
    casts = {
        name: replace(cast, target_dtype=_FNUZ.get(cast.target_dtype, cast.target_dtype))
        for name, cast in vars(config).items()
        if fnuz and name.startswith("cast_config")
    }
    layer = Float8Linear.from_float(plain, replace(config, emulate=emulate, **casts))
    return layer


def _kernels(emulate: bool) -> object:
    from torchao.quantization.quantize_.common import KernelPreference

    return KernelPreference.EMULATED if emulate else KernelPreference.AUTO
