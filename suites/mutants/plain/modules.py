"""Norm modules and grouped linears, made of the linear layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants.plain import linears
from quantcheck.suites.mutants.plain.linears import Builder

Function = Callable[..., Tensor]


def clamped_swiglu(u: Tensor, v: Tensor) -> Tensor:
    # From torch 2.14, `clamp` alone passes no gradient at exactly the limit.
    c = torch.where(u <= 7, u, 7.0)
    return c * torch.sigmoid(1.702 * c) * (torch.where(v.abs() <= 7, v, v.clamp(-7, 7)) + 1)


def in_float32(function: Function) -> Function:
    return lambda *values: function(*(value.float() for value in values)).to(values[0].dtype)


def gated(function: Function) -> Function:
    return lambda h: function(*h.chunk(2, dim=-1))


def gelu(u: Tensor) -> Tensor:
    return F.gelu(u, approximate="tanh")


def quick_gelu(u: Tensor) -> Tensor:
    return u * torch.sigmoid(1.702 * u)


class _SwigluByHand(torch.autograd.Function):
    """Its gradient is written out, and rounds where none of autograd's do."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(u, v)
        return F.silu(u) * v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        u, v = ctx.saved_tensors
        gate = torch.sigmoid(u)
        return grad * gate * (1 + u * (1 - gate)) * v, grad * F.silu(u)


swiglu_by_hand = gated(_SwigluByHand.apply)

ACTIVATIONS: dict[str, Function] = {
    "gelu": gelu,
    "geglu": gated(lambda u, v: gelu(u) * v),
    "qgelu": in_float32(quick_gelu),
    "qgeglu": gated(in_float32(lambda u, v: quick_gelu(u) * v)),
    "relu": F.relu,
    "reglu": gated(lambda u, v: F.relu(u) * v),
    "srelu": lambda u: F.relu(u) ** 2,
    "sreglu": gated(lambda u, v: F.relu(u) ** 2 * v),
    "silu": F.silu,
    "swiglu": gated(lambda u, v: F.silu(u) * v),
    "glu": gated(in_float32(lambda u, v: torch.sigmoid(u) * v)),
    "clamped_swiglu": gated(in_float32(clamped_swiglu)),
}


def torch_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
    if beta is None:
        return F.rms_norm(x, x.shape[-1:], gamma, eps)
    return F.layer_norm(x, x.shape[-1:], gamma, beta, eps)


def layer(linear: Builder, case: Case, weight: str, bias: str) -> Any:
    """One of the builders in `linears`, on other parameters."""
    params = {"weight": case.params[weight], "bias": case.params[bias]}
    return linear(replace(case, params=params))


def normed(case: Case, norm: Function) -> Function:
    options, params = case.options, case.params

    def call(x: Tensor) -> Any:
        gamma = params["layer_norm_weight"] + int(options["zero_centered_gamma"])
        return norm(x, gamma, params.get("layer_norm_bias"), options["eps"])

    return call


def norm_linear(linear: Builder | None = None, norm: Function = torch_norm) -> Builder:
    def build(case: Case) -> Any:
        first, last = normed(case, norm), layer(linear or linears.fused(), case, "weight", "bias")

        def call(x: Tensor) -> Any:
            n = first(x)
            return (last(n), n) if case.options["return_layernorm_output"] else last(n)

        return call

    return build


def mlp(
    fc1: Builder | None = None,
    fc2: Builder | None = None,
    norm: Function = torch_norm,
    activation: Function | None = None,
) -> Builder:
    def build(case: Case) -> Any:
        first = normed(case, norm)
        up = layer(fc1 or linears.fused(), case, "fc1_weight", "fc1_bias")
        down = layer(fc2 or fc1 or linears.fused(), case, "fc2_weight", "fc2_bias")
        act = activation or ACTIVATIONS[case.options["activation"]]
        return lambda x: down(act(up(first(x))))

    return build


def grouped(linear: Builder | None = None, *, expert: int | None = None) -> Builder:
    """A loop over the experts, of which only `expert` gets `linear` if that is given."""

    def build(case: Case) -> Any:
        kinds = [
            linear if linear and expert in (None, index) else linears.fused()
            for index in range(case.options["num_gemms"])
        ]
        layers = [layer(kind, case, f"weight{i}", f"bias{i}") for i, kind in enumerate(kinds)]

        def call(x: Tensor, m_splits: Tensor) -> Tensor:
            groups = zip(layers, x.split(m_splits.tolist()), strict=True)
            return torch.cat([one(rows) for one, rows in groups if len(rows)])

        return call

    return build
