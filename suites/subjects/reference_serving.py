"""The reference's kernels for serving: the two fused quantisers, `paged_attention` and `moe`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

import quantcheck
from quantcheck import Case, Quantized, Scaled
from quantcheck.reference_impl.activations import GATES, ActivationFunction
from quantcheck.reference_impl.formats import FP8_FORMATS
from quantcheck.reference_impl.kernels import rows
from quantcheck.reference_impl.kernels.moe import moe_op
from quantcheck.reference_impl.kernels.paged_attention import paged_attention_op
from quantcheck.reference_impl.modules.serving_linear import SCHEMES
from quantcheck.reference_impl.normalization import Norm
from quantcheck.reference_impl.passes.compat import operator_of
from quantcheck.reference_impl.passes.inference.manager import PassConfig, PostGradPassManager
from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer
from quantcheck.suites.subjects.reference_kernels import on_kernels

_ROWS = ("w8a8_fp8", "w8a8_fp8_block", "fp8_static", "w8a8_int8", "mxfp8")
_FUSED = ("float16", "float32", "ragged", "one_block", "second_user", "gain_between")
_NORMS = ("residual", "layernorm", "layernorm_residual", "zero_centered_gamma")
_ACTIVATIONS = (*(name for name in GATES if name != "swiglu"), "clamped_swiglu")
_CACHES = ("bf16", "fp8_static", "w8a8_fp8", "w8a8_int8", "nvfp4")
PAGED_VARIANTS = (
    *("float16", "prefill", "decode", "mixed", "shared_pages", "scattered_pages", "padded"),
    *("sliding_window", "sinks", "soft_cap", "head_size_128", "fp8_queries"),
)
_MIXTURES = (
    *("float16", "ragged", "one_token", "top_1", "many_experts", "unrouted"),
    *("geglu", "clamped_swiglu", "srelu"),
)
_OTHERS: dict[str, Quantizer] = {
    "fp8_static": Float8Quantizer(),
    "mxfp8": MXQuantizer(),
    "nvfp4": NVFP4Quantizer(),
}


def register(subject: quantcheck.Subject) -> None:
    subject.implements("norm_quant", recipes=_ROWS, variants=(*_FUSED, *_NORMS))(norm_quant)
    subject.implements("activation_quant", recipes=_ROWS, variants=(*_FUSED, *_ACTIVATIONS))(
        activation_quant
    )
    subject.implements("paged_attention", recipes=_CACHES, variants=PAGED_VARIANTS)(paged_attention)
    subject.implements("moe", recipes=(*SCHEMES, "bf16"), variants=_MIXTURES, emulates=True)(moe)


def norm_quant(case: Case) -> quantcheck.Hooked:
    key = Norm(*(case.options[n] for n in ("normalization", "eps", "zero_centered_gamma"))).key
    weight, bias = case.params["weight"], case.params.get("bias")

    def normed(x: Tensor, residual: Tensor | None = None) -> Any:
        return rows.norm_op(x, key, residual, weight, bias)

    return _then_quantized(case, normed, PassConfig(fuse_norm_quant=True), rows.norm_quant_op)


def activation_quant(case: Case) -> quantcheck.Hooked:
    key = ActivationFunction(case.options["activation"]).key
    config, fused = PassConfig(fuse_activation_quant=True), rows.activation_quant_op
    return _then_quantized(case, lambda x: rows.activation_op(x, key), config, fused)


def paged_attention(case: Case) -> quantcheck.Hooked:
    params, options = case.params, case.options
    caches = [
        [params[name] for name in (f"{each}_cache", f"{each}_scales") if name in params]
        for each in ("key", "value")
    ]
    scales = [case.scales.get(name) for name in ("query", "key", "value")]
    extras = options["window"], params.get("sinks"), options["soft_cap"]
    key = _key(case, "input")
    return on_kernels(case, lambda *args: paged_attention_op(*args, *caches, key, *scales, *extras))


def moe(case: Case) -> quantcheck.Hooked:
    activation = ActivationFunction(case.options["activation"])
    keys = _key(case, "input"), _key(case, "weight"), activation.key

    def call(x: Tensor, gate_up: Scaled, down: Scaled, *routing: Tensor) -> Any:
        weights = ([each for each in stored if each is not None] for stored in (gate_up, down))
        return moe_op(x, *weights, *routing, *keys)

    return on_kernels(case, call)


def _then_quantized(
    case: Case, produce: Callable[..., Any], config: PassConfig, fused: Any
) -> quantcheck.Hooked:
    """Unfused, as a model is written. Under Inductor, the pass makes one launch of it."""
    key, scale, options = _key(case, "input"), case.scales.get("input"), case.options
    manager = PostGradPassManager(config)

    def call(*args: Tensor) -> Any:
        y, *others = produce(*args)
        scaled = y if options["gain"] is None else y * options["gain"]
        quantized = Quantized(*rows.quantize_rows_op(scaled, key, scale))
        others = [*others, y] if options["unquantised"] else [*others]
        return (quantized, *others) if others else quantized

    def run(graph: fx.Graph) -> int:
        manager(graph)
        return manager.passes[-1].matched_count or 0

    count = options["matches"]
    nodes = {operator_of(rows.quantize_rows_op): (1, 1 - count), operator_of(fused): (0, count)}
    rewrite = quantcheck.Rewrite(run, nodes=nodes, misses=lambda: manager.misses)
    return replace(on_kernels(case, call), rewrite=rewrite)


def _key(case: Case, role: str) -> str | None:
    name, cast = case.recipe.name, case.recipe.casts[role]
    quantizer = getattr(SCHEMES[name], role) if name in SCHEMES else _OTHERS.get(name)
    if quantizer and cast.format.is_fnuz:
        stored = getattr(torch, cast.format.torch_name), cast.max
        known = (n for n, each in FP8_FORMATS.items() if (each.dtype, each.max) == stored)
        quantizer = replace(quantizer, format=next(known))  # type: ignore[type-var]
    return quantizer.key if quantizer else None
