"""A bit-level model of Ada's and Hopper's FP8 accumulator, after MMA-Sim's description."""

import torch
from torch import Tensor


def truncating_matmul(
    a: Tensor,
    b: Tensor,
    *,
    fraction_bits: int = 13,
    step: int = 32,
    promote_every: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """a @ b.T. Each step aligns its products and the running sum, and truncates toward zero.

    A product is aligned by the sum of its factors' exponents, without being normalised.
    """
    a_power, b_power = _exponent_field(a), _exponent_field(b)
    a, b = a.float(), b.float()
    total = a.new_zeros(len(a), len(b))
    running = torch.zeros_like(total) if start is None else start
    for first in range(0, a.shape[1], step):
        part = slice(first, first + step)
        largest = (a_power[:, None, part] * b_power[None, :, part]).amax(dim=-1)
        quantum = _quantum(torch.maximum(largest, running.abs()), fraction_bits)
        units = (a[:, None, part] * b[None, :, part]).div_(quantum[..., None]).trunc_().sum(dim=-1)
        running = (units + (running / quantum).trunc()) * quantum
        quantum = _quantum(running.abs(), fraction_bits)
        running = (running / quantum).trunc() * quantum
        if promote_every and (first + step) % promote_every == 0:
            total, running = total + running, torch.zeros_like(running)
    return total + running


def _power(magnitude: Tensor) -> Tensor:
    return (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)


def _exponent_field(values: Tensor) -> Tensor:
    """As a power of two. A subnormal has the smallest normal's, and a zero takes no part."""
    smallest = torch.finfo(values.dtype).smallest_normal
    return _power(values.float()).clamp(min=smallest) * (values.float() != 0)


def _quantum(magnitude: Tensor, fraction_bits: int) -> Tensor:
    return _power(magnitude).clamp(min=2.0**-100) * 2.0**-fraction_bits
