"""The extension's norms and activations. Each works in float32, rounds once, and may then cast."""

import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.suites.subjects.te_stand_in.casts import (
    bgrad_quantize,
    column_sums,
    quantize,
    torch_dtype,
)

_Function = Callable[..., Tensor]
_QUICK_GELU = 1.702


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _clamped_swiglu(
    x: Tensor, limit: float = 7.0, alpha: float = _QUICK_GELU, glu_linear_offset: float = 1.0
) -> Tensor:
    gate, linear = x.chunk(2, -1)
    # Unlike `clamp`'s, this gradient at the limit is the same in every release of torch.
    gate = torch.where(gate > limit, limit, gate)
    linear = torch.where(linear.abs() > limit, linear.detach().sign() * limit, linear)
    return gate * torch.sigmoid(alpha * gate) * (linear + glu_linear_offset)


def _gated(function: _Function, x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return function(gate) * linear


def derivative(function: _Function, grad: Tensor, x: Tensor, **settings: float) -> Tensor:
    # A checkpoint's hooks would count what this saves as the library's.
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), untouched:
        wide = x.detach().float().requires_grad_()
        result = function(wide, **settings)
        return torch.autograd.grad(result, wide, grad.float().view(result.shape))[0]


@torch.no_grad()
def _forward(function: _Function, x: Tensor, quantizer: Any, **settings: float) -> Any:
    return quantize(function(x.float(), **settings).to(x.dtype), quantizer)


def _backward(
    function: _Function, finish: Any, grad: Tensor, x: Tensor, quantizer: Any, **settings: float
) -> Any:
    return finish(derivative(function, grad, x, **settings).to(x.dtype), quantizer)


def _activations() -> Iterator[tuple[str, Callable[..., Any]]]:
    plain: dict[str, _Function] = {
        "gelu": gelu,
        "qgelu": lambda x: x * torch.sigmoid(_QUICK_GELU * x),
        "relu": F.relu,
        "srelu": lambda x: F.relu(x).square(),
        "silu": F.silu,
    }
    names = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu")
    gates = zip(names, (*plain.values(), torch.sigmoid), strict=True)
    gated = {name: functools.partial(_gated, gate) for name, gate in gates}
    for name, function in (plain | gated).items():
        yield name, functools.partial(_forward, function)
        yield f"d{name}", functools.partial(_backward, function, quantize)
    for name, function in plain.items():
        yield f"dbias_d{name}", functools.partial(_backward, function, bgrad_quantize)
    yield "clamped_swiglu", functools.partial(_forward, _clamped_swiglu)
    yield "clamped_dswiglu", functools.partial(_backward, _clamped_swiglu, quantize)


@torch.no_grad()
def _norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    out: None,
    quantizer: Any,
    dtype: Any,
    sm_margin: int,
    zero_centered: bool,
    *,
    centres: bool,
) -> tuple[Any, Tensor | None, Tensor]:
    if out is not None:
        raise NotImplementedError("the stand-in's norms take no buffer")
    mean = x.float().mean(-1) if centres else None
    centred = _centred(x, mean)
    rsigma = (centred.square().mean(-1) + eps).rsqrt()
    result = centred * rsigma[..., None] * (gamma.float() + zero_centered)
    result = result if beta is None else result + beta
    return quantize(result.to(torch_dtype(dtype)), quantizer), mean, rsigma


def _centred(x: Tensor, mean: Tensor | None) -> Tensor:
    return x.float() if mean is None else x.float() - mean[..., None]


@torch.no_grad()
def _norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, ...]:
    normed, wide = _centred(x, mean) * rsigma[..., None], grad.float().reshape(x.shape)
    scaled = wide * (gamma.float() + zero_centered)
    inner = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    sums = [column_sums(wide * normed)]
    if mean is not None:
        inner -= scaled.mean(-1, keepdim=True)
        sums.append(column_sums(wide))
    return (inner * rsigma[..., None]).to(x.dtype), *(each.to(gamma.dtype) for each in sums)


FUNCTIONS = MappingProxyType(
    {
        **dict(_activations()),
        "layernorm_fwd": functools.partial(_norm, centres=True),
        "layernorm_bwd": _norm_backward,
        "rmsnorm_fwd": lambda x, gamma, *rest: _norm(x, gamma, None, *rest, centres=False),
        "rmsnorm_bwd": lambda grad, x, *rest: _norm_backward(grad, x, None, *rest),
    }
)
