"""Other legal forms of torch's arithmetic, which rewritten source calls.

Source does not show a value's type, so each form leaves alone what it has no licence to change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ORDERS = ("halves", "thirds", "reversed", "interleaved", "float64")
_UNITS = 2  # of float32, by which a value may move


def product(a: Any, b: Any, order: str) -> Any:
    """a @ b, summed in another order, and rounded to its dtype once."""
    if not (_is_summed(a) and _is_summed(b) and a.dtype == b.dtype and min(a.dim(), b.dim()) > 1):
        return a @ b
    if torch.is_autocast_enabled(a.device.type):
        return a @ b
    parts = zip(_parts(a, -1, order), _parts(b, -2, order), strict=True)
    return torch.stack([x @ y for x, y in parts]).sum(dim=0).to(a.dtype)


def total(values: Any, order: str, is_mean: bool, /, dim: int, **more: Any) -> Any:
    if not (_is_summed(values) and isinstance(dim, int)):
        return (values.mean if is_mean else values.sum)(dim=dim, **more)
    dtype = more.pop("dtype", values.dtype)
    sums = [part.sum(dim=dim, **more) for part in _parts(values, dim, order)]
    return (torch.stack(sums).sum(dim=0) / (values.shape[dim] if is_mean else 1)).to(dtype)


def near(usual: Callable[..., Any], other: Callable[..., Any], *arguments: Any) -> Any:
    """The other form of a float32 result, but not where it overflows or loses more than a bit."""
    result = usual(*arguments)
    if not (isinstance(result, Tensor) and result.dtype == torch.float32):
        return result
    if any(isinstance(each, int | float) and each == 0 for each in arguments):
        return result
    with torch.no_grad():
        step = other(*arguments) - result
        is_near = step.abs() < _UNITS * torch.finfo(torch.float32).eps * result.abs()
    return torch.where(is_near, result + step.where(is_near, 0.0), result)


def norm(x: Tensor, shape: Any, gamma: Tensor, *rest: Any, rounds_early: bool) -> Any:
    """`F.layer_norm` if a bias comes before eps, and else `F.rms_norm`."""
    *bias, eps = rest
    values = x.float() - x.float().mean(dim=-1, keepdim=True) if bias else x.float()
    values = values * (values.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    values = (values.to(x.dtype) if rounds_early else values) * gamma
    return (values + bias[0] if bias and bias[0] is not None else values).to(x.dtype)


def _is_summed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize in (2, 4)


def _parts(values: Tensor, dim: int, order: str) -> list[Tensor]:
    values = values.double() if order == "float64" else values.float()
    if order == "interleaved":
        last = values.movedim(dim, -1)
        return [last[..., start::2].movedim(-1, dim) for start in (0, 1)]
    if order == "reversed":
        return [values.flip(dim)]
    return list(values.tensor_split({"halves": 2, "thirds": 3}.get(order, 1), dim))
