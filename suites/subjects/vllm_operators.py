"""Python bodies for the CUDA operators that vLLM's passes and its fused MoE call.

They are defined only where vLLM's extension cannot be loaded. Most are vLLM's own forms in torch's
operators. A cell that uses them judges the code around them, and says nothing of the CUDA kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantcheck.suites.subjects.vllm_modules import fp8_quantizer, module

_Bodies = dict[str, Callable[..., Any] | None]
_INTO = "Tensor! result, Tensor input"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
GROUP_FLOOR = 1e-10  # on amax: the `eps` that vLLM passes


@functools.cache
def define_operators() -> None:
    """The patterns name each argument, so the schemas must be the extension's."""
    module("_custom_ops")  # it loads the extension, if it can
    if hasattr(torch.ops._C, "rms_norm_static_fp8_quant"):
        return
    for signature, body in (_quantizers() | _experts()).items():
        name, _, arguments = signature.partition("(")
        torch.library.define(name, f"({arguments} -> ()")
        torch.library.register_fake(name, lambda *args, **kwargs: None)
        if body:
            torch.library.impl(name, "default", _returning_nothing(body))


def _returning_nothing(body: Callable[..., Any]) -> Callable[..., None]:
    def run(*args: Any) -> None:
        body(*args)

    return run


def _quantizers() -> _Bodies:
    gated = module("model_executor.layers.activation").SiluAndMul.forward_native
    fixed, by_token = fp8_quantizer(static=True), fp8_quantizer(static=False)

    def static(out: Tensor, x: Tensor, scale: Tensor, shape: object = None) -> None:
        out.copy_(fixed.forward_native(x, scale)[0])

    def dynamic(out: Tensor, x: Tensor, scales: Tensor, bound: Tensor | None) -> None:
        codes, found = by_token.forward_native(x, None, bound)
        out.copy_(codes)
        scales.copy_(found)

    normed = (
        f"{_INTO}, Tensor weight, Tensor! scale, float epsilon, Tensor? scale_ub, Tensor!? residual"
    )
    return {
        f"_C::silu_and_mul({_INTO})": lambda out, x: out.copy_(gated(x)),
        f"_C::silu_and_mul_quant({_INTO}, Tensor scale)": (
            lambda out, x, scale: static(out, gated(x), scale)
        ),
        f"_C::static_scaled_fp8_quant({_INTO}, Tensor scale, int[]? group_shape=None)": static,
        f"_C::dynamic_per_token_scaled_fp8_quant({_INTO}, Tensor! scale, Tensor? scale_ub)": (
            dynamic
        ),
        "_C::per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, "
        "int group_size, float eps, float fp8_min, float fp8_max, bool scale_ue8m0, "
        "bool dummy_is_scale_transposed, bool dummy_is_tma_aligned)": (
            lambda x, out, scales, size, eps, low, high, ue8m0, *layout: _by_group(
                out, x, scales, size, eps, ue8m0
            )
        ),
        f"_C::rms_norm_static_fp8_quant({_INTO}, Tensor weight, Tensor scale, float epsilon)": (
            lambda out, x, weight, scale, eps: static(out, _norm(x, weight, eps, None), scale)
        ),
        f"_C::fused_add_rms_norm_static_fp8_quant({_INTO}, Tensor! residual, Tensor weight, "
        "Tensor scale, float epsilon)": lambda out, x, residual, weight, scale, eps: static(
            out, _norm(x, weight, eps, residual), scale
        ),
        f"_C::rms_norm_dynamic_per_token_quant({normed})": (
            lambda out, x, weight, scales, eps, bound, residual: dynamic(
                out, _norm(x, weight, eps, residual), scales, bound
            )
        ),
        f"_C::rms_norm_per_block_quant({normed}, int group_size, bool is_scale_transposed)": (
            lambda out, x, weight, scales, eps, bound, residual, size, transposed: _by_group(
                out, _norm(x, weight, eps, residual), scales, size, GROUP_FLOOR, False
            )
        ),
        # The passes only look these up, or trace them.
        "_C::dynamic_scaled_fp8_quant()": None,
        "_C::fused_add_rms_norm()": None,
        "_C::rotary_embedding()": None,
        "_C::silu_and_mul_per_block_quant(Tensor! out, Tensor input, Tensor! scales, "
        "int group_size, Tensor? scale_ub=None, bool is_scale_transposed=False)": None,
    }


def _norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Any:
    native = module("ir").ops
    if residual is None:
        return native.rms_norm(x, weight, eps)
    y, total = native.fused_add_rms_norm(x, residual, weight, eps)
    residual.copy_(total)
    return y


def _by_group(out: Tensor, x: Tensor, scales: Tensor, size: int, eps: float, ue8m0: bool) -> None:
    """vLLM's form in torch's operators ignores `eps`, and has a higher floor."""
    groups = x.float().unflatten(-1, (-1, size))
    found = groups.abs().amax(dim=-1).clamp(min=eps) / _FP8_MAX
    scales.copy_(found.double().log2().ceil().exp2() if ue8m0 else found)
    out.copy_((groups / scales[..., None]).clamp(-_FP8_MAX, _FP8_MAX).flatten(-2))


def _experts() -> _Bodies:
    return {
        "_moe_C::moe_sum(Tensor input, Tensor! output, Tensor? topk_ids, Tensor? expert_map)": (
            lambda rows, out, *unused: out.copy_(rows.float().sum(dim=1))
        ),
        "_moe_C::moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, "
        "Tensor! sorted_token_ids, Tensor! experts_ids, Tensor! num_tokens_post_pad, "
        "Tensor? expert_map, Tensor!? scatter_idx)": _align,
    }


def _align(
    ids: Tensor,
    experts: int,
    block: int,
    rows: Tensor,
    owners: Tensor,
    total: Tensor,
    places: Tensor | None,
    *unused: Any,
) -> None:
    """Lists each expert's rows, padded to whole blocks, and each block's expert."""
    ids = ids if places is None else places[ids]  # -1 for another rank's expert
    rows.fill_(ids.numel())
    owners.fill_(-1)
    start = 0
    for expert in range(experts):
        own = (ids.flatten() == expert).nonzero().flatten()
        end = start + len(own) + -len(own) % block
        rows[start : start + len(own)] = own
        owners[start // block : end // block] = expert
        start = end
    total.fill_(start)
