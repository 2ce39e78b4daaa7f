"""Element formats, and the casts into and out of them."""

from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor


@dataclass(frozen=True)
class ElementFormat:
    dtype: torch.dtype
    max: float
    max_exponent: int


FP8_FORMATS = MappingProxyType(
    {
        "e4m3": ElementFormat(torch.float8_e4m3fn, max=448.0, max_exponent=8),
        "e5m2": ElementFormat(torch.float8_e5m2, max=57344.0, max_exponent=15),
        "e4m3fnuz": ElementFormat(torch.float8_e4m3fnuz, max=240.0, max_exponent=7),
        "e4m3fnuz_224": ElementFormat(torch.float8_e4m3fnuz, max=224.0, max_exponent=7),
        "e5m2fnuz": ElementFormat(torch.float8_e5m2fnuz, max=57344.0, max_exponent=15),
    }
)
E2M1_MAX = 6.0
E8M0_BIAS = 127
E8M0_NAN = 255
FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_MANTISSA_BITS = 23
FLOAT32_MANTISSA_MASK = (1 << FLOAT32_MANTISSA_BITS) - 1


def divide(numerator: float, denominator: Tensor) -> Tensor:
    """A correctly rounded quotient: `numerator / tensor` multiplies by a rounded reciprocal."""
    return torch.full_like(denominator, numerator) / denominator


def to_fp8(values: Tensor, element: ElementFormat, *, overwrite: bool = False) -> Tensor:
    """Round to nearest even. Overflow and infinity saturate, and NaN stays NaN."""
    # What torch's own cast does on overflow depends on the format and the release.
    clamp = values.clamp_ if overwrite else values.clamp
    return clamp(-element.max, element.max).to(element.dtype)


def to_float32(values: Tensor) -> Tensor:
    """A contiguous float32 copy of any floating-point tensor, which the caller may overwrite."""
    # torch's CPU casts from FP8 take one element at a time. Those from float16 are vectorised.
    if values.is_cpu and values.dtype == torch.float8_e5m2:
        values = values.view(torch.int8).short().bitwise_left_shift_(8).view(torch.float16)
    elif values.is_cpu and values.dtype == torch.float8_e4m3fn:
        return _from_e4m3(values.contiguous())
    return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def to_e2m1(values: Tensor, *, stochastic: bool = False) -> Tensor:
    """Encode as FP4, two codes to a byte, with the even-indexed one in the low nibble.

    Overflow saturates. E2M1 has no NaN, which becomes the largest magnitude.
    """
    magnitude = values.abs().nan_to_num(E2M1_MAX).clamp(max=E2M1_MAX)
    # The grid is 0, 0.5, 1, 1.5 | 2, 3 | 4, 6: three stretches, each evenly spaced.
    stretch = (magnitude >= 2).float() + (magnitude >= 4).float()
    steps = magnitude * (2 / (1 << stretch.int()))
    if stochastic:
        below = steps.floor()
        steps = below + (torch.rand_like(steps) < steps - below)
    codes = (steps.round() + 2 * stretch).to(torch.uint8) | (values.signbit().to(torch.uint8) << 3)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def from_e2m1(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)
    index = (codes & 7).float()
    magnitude = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, 2 * index - 8))
    return torch.where(codes >= 8, -magnitude, magnitude)


def from_e8m0(biased: Tensor) -> Tensor:
    """2^(byte - 127) as float32. Byte 255 is NaN."""
    bits = biased.int() << FLOAT32_MANTISSA_BITS
    subnormal = 1 << (FLOAT32_MANTISSA_BITS - 1)
    powers = torch.where(biased == 0, subnormal, bits).view(torch.float32)
    return torch.where(biased == E8M0_NAN, torch.nan, powers)


def _from_e4m3(values: Tensor) -> Tensor:
    # Line the mantissas up. That leaves a copy of the sign in float16's extra exponent bit.
    extra_exponent_bit, last_place = 1 << 14, 1 << 7
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~extra_exponent_bit)
    # Only NaN, which is all ones, carries into that bit, and setting it gives float16's NaN.
    bits |= (bits + last_place).bitwise_and_(extra_exponent_bit)
    return bits.view(torch.float16).float().mul_(2 ** (15 - 7))  # the two exponent biases
