"""torch's scaled and grouped GEMMs and its attention, as the kernel ops."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

import quantcheck
from quantcheck import Case, Scaled
from quantcheck.harness.spec.generations import find_generation
from quantcheck.harness.spec.recipes import Gemm
from quantcheck.reference_impl.gemm import swizzle

ATTENTION_VARIANTS = (
    "float16",
    "non_causal",
    "decode",
    "long_context",
    "multi_head",
    "multi_query",
    "head_size_128",
    "head_size_80",
    "output_scale",
    "output_scale_only",
)
_Kind = F.ScalingType
_SWIZZLED = F.SwizzleType.SWIZZLE_32_4_4
# These have another recipe's layout, so they take the newer operator and leave it the older.
_BY_NAME = {"fp8_static": _Kind.TensorWise, "mxfp8_floor": _Kind.BlockWise1x32}


def gemm(case: Case) -> Callable[..., Tensor]:
    name, dtype, fast = case.recipe.name, case.dtype, case.options["fast_accumulation"]
    if name == "bf16":
        return lambda a, b, bias: F.linear(a.data, b.data, bias)
    require_gemm(case, name)
    square_blocks = case.options["product"] != "weight_gradient"

    def older(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        assert a.scales is not None
        assert b.scales is not None
        scales = (
            (swizzle(a.scales), swizzle(b.scales)) if name == "mxfp8" else (a.scales, b.scales.t())
        )
        return torch._scaled_mm(
            a.data, b.data.t(), *scales, bias, out_dtype=dtype, use_fast_accum=fast
        )

    def described(operand: Scaled, square: bool) -> tuple[Tensor, Any, Any, Any]:
        """The data, the scales, their kind and their swizzle."""
        data, scales, tensor_scale = operand
        assert scales is not None
        if tensor_scale is not None:
            kinds, swizzles = (
                [_Kind.BlockWise1x16, _Kind.TensorWise],
                [_SWIZZLED, F.SwizzleType.NO_SWIZZLE],
            )
            return (
                data.view(torch.float4_e2m1fn_x2),
                [swizzle(scales), tensor_scale],
                kinds,
                swizzles,
            )
        if name == "mxfp8_floor":
            return data, swizzle(scales), _BY_NAME[name], _SWIZZLED
        if name in _BY_NAME:
            return data, scales, _BY_NAME[name], None
        if square:
            return data, F.pad(scales, (0, -scales.shape[1] % 4)).t(), _Kind.BlockWise128x128, None
        return data, scales.t().contiguous().t(), _Kind.BlockWise1x128, None

    def newer(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        (x, *of_x), (w, *of_w) = described(a, False), described(b, square_blocks)
        scaling: Any = *of_x[:2], *of_w[:2], of_x[2], of_w[2], bias, dtype
        return F.scaled_mm(x, w.t(), *scaling)

    multiply = older if name in ("fp8_current", "fp8_rowwise", "mxfp8") else newer
    # Both operators want a row-major first operand.
    return lambda a, b, bias: multiply(Scaled(a.data.contiguous(), *a[1:]), b, bias)


def grouped_gemm(case: Case) -> Callable[..., Tensor]:
    if case.recipe.name == "bf16":
        return lambda a, b, offsets: torch._grouped_mm(a.data, b.data.mT, offsets)
    require_grouped_gemm(case)
    fast = case.options["fast_accumulation"]

    def call(a: Scaled, b: Scaled, offsets: Tensor) -> Tensor:
        assert a.scales is not None
        assert b.scales is not None
        if b.data.dim() == 3:
            scales = a.scales.flatten(), b.scales.squeeze(2)
        else:  # group after group
            scales = a.scales.t().flatten(), b.scales.t().flatten()
        return torch._scaled_grouped_mm(a.data, b.data.mT, *scales, offsets, use_fast_accum=fast)

    return call


def attention(case: Case) -> Callable[..., Tensor]:
    """SDPA knows no lengths, so every query meets every cache under a mask."""
    scales, causal, cast = dict(case.scales), case.options["causal"], case.recipe.input
    fp8, top = getattr(torch, cast.format.torch_name), cast.max

    def call(
        query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor
    ) -> Tensor:
        token = torch.arange(len(query), device=query.device)[:, None, None]
        slot = torch.arange(keys.shape[1], device=query.device)
        filled, stops = slot < lengths[:, None], starts[1:, None]
        visible = filled & (token >= starts[:-1, None]) & (token < stops)
        if causal:
            visible = visible & (lengths[:, None] - slot >= stops - token)
        visible = visible.flatten(1)

        def by_head(cache: Tensor, name: str) -> Tensor:
            decoded = (cache.float() * scales[name]).to(query.dtype) if name in scales else cache
            kept = torch.where(filled[:, :, None, None], decoded, 0.0)
            return kept.flatten(0, 1).transpose(0, 1)[None]

        arguments = query.transpose(0, 1)[None], by_head(keys, "key"), by_head(values, "value")
        output = F.scaled_dot_product_attention(*arguments, visible, enable_gqa=True)
        output = torch.where(visible.any(dim=1)[:, None, None], output[0].transpose(0, 1), 0.0)
        if "output" not in scales:
            return output
        return (output.float() * scales["output"].reciprocal()).clamp(-top, top).to(fp8)

    return call


def require_grouped_gemm(case: Case) -> None:
    if not case.native or Gemm.ROW not in find_generation(case.generation).grouped_gemms:
        raise quantcheck.Unsupported(f"torch has no grouped FP8 GEMM for {case.generation}")


def require_gemm(case: Case, recipe: str) -> None:
    on_cpu = ["fp8_current"]
    if TorchVersion(torch.__version__) >= "2.13":
        on_cpu += ["fp8_rowwise", "fp8_static"]
    if not case.native and recipe not in on_cpu:
        raise quantcheck.Unsupported("torch has no CPU kernel for this GEMM")
    if find_generation(case.generation).is_amd and case.recipe.gemm is Gemm.MX:
        raise quantcheck.Unsupported("the layout of MX scales depends on the ROCm release")
