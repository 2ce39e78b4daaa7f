"""`norm_quant` and `activation_quant`, declared as a user's own op is."""

from typing import Any

from torch import Tensor

from quantcheck.harness.oracle.chain.activations import ACTIVATIONS
from quantcheck.harness.spec.user_ops import Casts, Value, declare_op

_ROWS = "tokens features"
_FUSED: dict[str, Value] = {"unquantised": False, "gain": None, "matches": 1}
# A pass that fuses the quantiser with what comes before it must leave these alone.
_NEAR_MISSES: dict[str, dict[str, Value]] = {
    "second_user": {"unquantised": True, "matches": 0},
    "gain_between": {"gain": 0.75, "matches": 0},
}


def _quantised(casts: Casts, y: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    scaled = y if options["gain"] is None else y * options["gain"]
    return casts.quantize(scaled), y if options["unquantised"] else None


def _norm_quant(
    casts: Casts, x: Tensor, residual: Any, weight: Tensor, bias: Any, **options: Any
) -> tuple[Tensor | None, ...]:
    total = x if residual is None else x + residual
    # A compiler may take the statistics from the sum, and then load the rounded one.
    measured, loaded = casts.may_round(total), casts.may_round(total)
    mean = measured.mean(dim=-1, keepdim=True) if options["normalization"] == "LayerNorm" else 0.0
    variance = (measured - mean).square().mean(dim=-1, keepdim=True)
    normalised = (loaded - mean) * (variance + options["eps"]).rsqrt()
    gamma = casts.may_round(1 + weight) if options["zero_centered_gamma"] else weight
    y = casts.may_round(normalised) * gamma
    y = casts.may_round(y if bias is None else casts.may_round(y) + bias)
    output, unquantised = _quantised(casts, y, options)
    return output, None if residual is None else total, unquantised


def _activation_quant(casts: Casts, x: Tensor, **options: Any) -> tuple[Tensor | None, ...]:
    return _quantised(casts, casts.activation(options["activation"], x), options)


_LAYERNORM: dict[str, Value] = {"normalization": "LayerNorm", "bias": True}
NORM_QUANT = declare_op(
    "norm_quant",
    _norm_quant,
    dims=_ROWS,
    args={"x": _ROWS, "residual": _ROWS},
    params={"weight": "features", "bias": "features"},
    results={"output": _ROWS, "residual": _ROWS, "unquantised": _ROWS},
    options={
        "normalization": "RMSNorm",
        "eps": 1e-5,
        "residual": False,
        "bias": False,
        "zero_centered_gamma": False,
        **_FUSED,
    },
    variants={
        "residual": {"residual": True},
        "layernorm": _LAYERNORM,
        "layernorm_residual": _LAYERNORM | {"residual": True},
        "zero_centered_gamma": {"zero_centered_gamma": True},
        **_NEAR_MISSES,
    },
)
ACTIVATION_QUANT = declare_op(
    "activation_quant",
    _activation_quant,
    dims=_ROWS,
    args={"x": "tokens 2*features"},
    results={"output": _ROWS, "unquantised": _ROWS},
    options={"activation": "swiglu", **_FUSED},
    variants={
        **{n: {"activation": n} for n, a in ACTIVATIONS.items() if a.gate and n != "swiglu"},
        **_NEAR_MISSES,
    },
)
