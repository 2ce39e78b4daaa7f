"""The ops for which torch has no one operator, as a user would write them with its others.

A benchmark sets them beside the other subjects. Inductor fuses the quantisers.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

import quantcheck
from quantcheck import Case, Quantized, Scaled
from quantcheck.harness.spec.recipes import ScaleRule
from quantcheck.suites.subjects import reference_passes, torchao

subject = quantcheck.Subject("torch_plain", expectations=Path(__file__).with_suffix(".toml"))

_ROWS = ("fp8_static", "w8a8_fp8", "w8a8_fp8_block", "mxfp8")
_BIAS = 127  # of E8M0, and of float32's exponent


@subject.implements("layernorm_linear", recipes=["bf16"])
def layernorm_linear(case: Case) -> Callable[[Tensor], Tensor]:
    params = case.params
    return lambda x: F.linear(_normed(case, x), params["weight"], params["bias"])


@subject.implements("layernorm_mlp", recipes=["bf16"])
def layernorm_mlp(case: Case) -> Callable[[Tensor], Tensor]:
    def call(x: Tensor) -> Tensor:
        hidden = F.linear(_normed(case, x), case.params["fc1_weight"], case.params["fc1_bias"])
        hidden = F.gelu(hidden, approximate="tanh")
        return F.linear(hidden, case.params["fc2_weight"], case.params["fc2_bias"])

    return call


@subject.implements("grouped_linear", recipes=["bf16"])
def grouped_linear(case: Case) -> Callable[[Tensor, Tensor], Tensor]:
    return torchao.grouped(case, torch._grouped_mm)


@subject.implements("moe", recipes=["bf16"])
def moe(case: Case) -> Callable[..., Tensor]:
    def call(x: Tensor, gate_up: Scaled, down: Scaled, ids: Tensor, weights: Tensor) -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        every = torch.arange(len(down.data), device=x.device, dtype=experts.dtype)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.data.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, down.data.mT, ends)[order.argsort()]
        return (rows.view(*ids.shape, -1) * weights[..., None]).sum(dim=1).to(x.dtype)

    return call


@subject.implements("attention", recipes=["bf16"], variants=["decode"])
def attention(case: Case) -> Callable[..., Tensor]:
    def call(query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor) -> Any:
        return _attended(query, starts, lengths, lambda at, n: (keys[at, :n], values[at, :n]))

    return call


@subject.implements("paged_attention", recipes=["bf16"], variants=["prefill", "decode"])
def paged_attention(case: Case) -> Callable[..., Tensor]:
    caches = case.params["key_cache"], case.params["value_cache"]

    def call(query: Tensor, key: Tensor, value: Tensor, table: Tensor, *batch: Tensor) -> Tensor:
        starts, lengths, slots = batch
        for cache, new in zip(caches, (key, value), strict=True):
            cache.flatten(0, 1)[slots] = new

        def gathered(at: slice, length: int) -> Iterator[Tensor]:
            pages = table[at, : -(-length // caches[0].shape[1])]
            return (cache[pages].flatten(1, 2)[:, :length] for cache in caches)

        return _attended(query, starts, lengths, gathered)

    return call


@subject.implements("train_step", recipes=["bf16"], variants=["unprobed"])
def train_step(case: Case) -> Callable[..., Any]:
    """Unconverted, the reference's Llama has only torch's layers, which its passes refuse."""
    return reference_passes.train_step(case).call


@subject.implements("quantize", recipes=_ROWS)
def quantize(case: Case) -> Callable[[Tensor], Quantized]:
    return lambda x: _quantized(case, x)


@subject.implements("norm_quant", recipes=_ROWS)
def norm_quant(case: Case) -> Callable[[Tensor], Quantized]:
    weight, eps = case.params["weight"], case.options["eps"]
    return lambda x: _quantized(case, F.rms_norm(x, weight.shape, weight, eps))


@subject.implements("activation_quant", recipes=_ROWS)
def activation_quant(case: Case) -> Callable[[Tensor], Quantized]:
    def call(x: Tensor) -> Quantized:
        gate, up = x.chunk(2, dim=-1)
        return _quantized(case, F.silu(gate) * up)

    return call


def _normed(case: Case, x: Tensor) -> Tensor:
    weight, bias = case.params["layer_norm_weight"], case.params["layer_norm_bias"]
    return F.layer_norm(x, weight.shape, weight, bias, case.options["eps"])


def _attended(
    query: Tensor, starts: Tensor, lengths: Tensor, cached: Callable[[slice, int], Any]
) -> Tensor:
    """With one call for each run of sequences that have the same sizes."""
    output, bounds, first = torch.zeros_like(query), starts.tolist(), 0
    counts = (stop - start for start, stop in itertools.pairwise(bounds))
    for (count, length), run in itertools.groupby(zip(counts, lengths.tolist(), strict=True)):
        at = slice(first, first := first + len(list(run)))
        if seeing := min(count, length):
            own, results = (
                each[bounds[at.start] : bounds[at.stop]].unflatten(0, (-1, count))[:, -seeing:]
                for each in (query, output)
            )
            q, k, v = (each.transpose(1, 2) for each in (own, *cached(at, length)))
            mask = causal_lower_right(seeing, length) if seeing > 1 else None
            found = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            results.copy_(found.transpose(1, 2))
    return output


def _quantized(case: Case, y: Tensor) -> Quantized:
    cast = case.recipe.input
    blocks = y.float().unflatten(-1, (-1, cast.block[1] or y.shape[-1]))
    if cast.rule is ScaleRule.STATIC:
        stored = scales = case.scales["input"]
    elif cast.rule is ScaleRule.AMAX:
        stored = scales = (blocks.abs().amax(dim=-1) / cast.max).clamp(min=2.0**-126)
    else:  # the next power of two
        bits = (blocks.abs().amax(dim=-1) / cast.max).view(torch.int32)
        exponents = (((bits >> 23) & 255) + ((bits << 9) != 0)).clamp(max=255)
        stored = exponents.to(torch.uint8)  # CPU Inductor has no type for E8M0
        scales = torch.exp2((exponents - _BIAS).float())
    codes = (blocks / scales[..., None]).clamp(-cast.max, cast.max).flatten(-2)
    return Quantized(codes.to(getattr(torch, cast.format.torch_name)), stored)
