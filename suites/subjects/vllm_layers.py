"""vLLM's paged attention and its mixture of experts, both in Triton."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import Case, Scaled
from quantcheck.suites.subjects.vllm_modules import module
from quantcheck.suites.subjects.vllm_operators import define_operators


def paged_attention(case: Case) -> Callable[..., Tensor]:
    _require_a_gpu()
    attend = module("v1.attention.ops.triton_unified_attention").unified_attention
    write, settings = _cache(case)
    caches, window = (case.params["key_cache"], case.params["value_cache"]), case.options["window"]

    def call(query: Tensor, key: Tensor, value: Tensor, table: Tensor, *places: Tensor) -> Tensor:
        starts, lengths, slots = places
        write(key.contiguous(), value.contiguous(), *caches, slots)
        output = torch.empty(query.shape, dtype=case.dtype, device=query.device)
        attend(
            query.contiguous(),
            *caches,
            output,
            cu_seqlens_q=starts,
            max_seqlen_q=1 if case.options["phase"] == "decode" else len(query),
            seqused_k=lengths,
            max_seqlen_k=table.shape[1] * caches[0].shape[1],
            softmax_scale=query.shape[-1] ** -0.5,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            block_table=table.contiguous(),
            softcap=case.options["soft_cap"] or 0,
            sinks=case.params.get("sinks"),
            **{f"{name[0]}_descale": case.scales.get(name) for name in ("query", "key", "value")},
            **settings,
        )
        return output

    return call


def _cache(case: Case) -> tuple[Callable[..., None], dict[str, Any]]:
    """What writes it, and what tells the attention kernel how to read it."""
    writers = module("v1.attention.ops.triton_reshape_and_cache_flash")
    modes = module("v1.kv_cache_interface").KVQuantMode
    if "key_scales" not in case.params:
        one = torch.ones((), device=case.device)
        scales = [case.scales.get(name, one) for name in ("key", "value")]
        kind, mode = ("fp8", modes.FP8_PER_TENSOR) if case.scales else ("auto", modes.NONE)
        return (
            lambda *args: writers.triton_reshape_and_cache_flash(*args, kind, *scales),
            {"kv_quant_mode": mode},
        )
    is_integer = case.recipe.input.format.is_integer
    mode = modes.INT8_PER_TOKEN_HEAD if is_integer else modes.FP8_PER_TOKEN_HEAD
    of_keys, of_values = (case.params[f"{name}_scales"][..., 0] for name in ("key", "value"))
    write = writers.triton_reshape_and_cache_flash_per_token_head_quant
    return (
        lambda *args: write(*args[:-1], of_keys, of_values, args[-1], mode),
        {"kv_quant_mode": mode, "k_scale_cache": of_keys, "v_scale_cache": of_values},
    )


def moe(case: Case) -> Callable[..., Tensor]:
    _require_a_gpu()
    define_operators()
    experts = module("model_executor.layers.fused_moe.fused_moe").fused_experts_impl
    cast, in_blocks = case.recipe.weight, case.recipe.weight.block[1] == 128

    def call(x: Tensor, gate_up: Scaled, down: Scaled, ids: Tensor, weights: Tensor) -> Any:
        return experts(
            *(each.contiguous() for each in (x, gate_up.data, down.data, weights, ids)),
            use_fp8_w8a8=cast.format.name == "e4m3",
            use_int8_w8a8=cast.format.is_integer,
            per_channel_quant=cast.block[0] == 1,
            block_shape=[128, 128] if in_blocks else None,
            w1_scale=gate_up.scales,
            w2_scale=down.scales,
            a1_scale=case.scales.get("input"),
            a2_scale=case.scales.get("hidden"),
        )

    return call


def _require_a_gpu() -> None:
    if not torch.cuda.is_available():
        raise quantcheck.Unsupported("vLLM asks the GPU how to launch these kernels")
