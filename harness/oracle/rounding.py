"""Rounding float64 values to a format, without torch's casts: those changed between releases."""

import functools

import torch
from torch import Tensor

from quantcheck.harness.spec.formats import E8M0, Format

_EXPONENT_FIELD = 0x7FF << 52


def binade(values: Tensor) -> Tensor:
    """The largest power of two that does not exceed each magnitude."""
    return (values.view(torch.int64) & _EXPONENT_FIELD).view(torch.float64)


def spacing(values: Tensor, fmt: Format) -> Tensor:
    """The gap between the two neighbours of each value on the format's grid."""
    power = binade(values).clamp_(2.0**fmt.min_exponent, 2.0**fmt.max_exponent)
    return power.mul_(2.0**-fmt.mantissa_bits)


def round_nearest(values: Tensor, fmt: Format) -> Tensor:
    """Ties go to even. Overflow gives infinity, and NaN stays NaN."""
    if fmt.is_integer:
        return values.round()
    gap = spacing(values, fmt)
    rounded = (values / gap).round_().mul_(gap)
    if not rounded.numel() or all(abs(float(end)) <= fmt.max for end in rounded.aminmax()):
        return rounded
    return torch.where(rounded.abs() > fmt.max, rounded * torch.inf, rounded)


def round_ties_away(values: Tensor, fmt: Format) -> Tensor:
    """As C's `round` does, for values within the format's range."""
    gap = spacing(values, fmt)
    return (values.abs() / gap + 0.5).floor().copysign(values) * gap


def saturate(values: Tensor, fmt: Format) -> Tensor:
    """Clamp to the finite range. A format without NaN turns it into its maximum."""
    clamped = values.clamp(-fmt.max, fmt.max)
    return clamped if fmt.has_nan else clamped.nan_to_num(fmt.max)


def single(values: Tensor) -> Tensor:
    """The result of one float32 operation, given its exact value."""
    return values.float().double()


def decode(codes: Tensor, fmt: Format) -> Tensor:
    """The values of integer codes of at most eight bits."""
    return _code_values(fmt)[codes.long()]


@functools.cache
def _code_values(fmt: Format) -> Tensor:
    if fmt is E8M0:
        powers = [2.0 ** (byte + fmt.min_exponent) for byte in range(255)]
        return torch.tensor([*powers, torch.nan], dtype=torch.float64)
    if fmt.is_integer:
        return torch.arange(256).to(torch.int8).double()
    steps = 1 << fmt.mantissa_bits
    magnitudes = []
    for code in range(1 << (fmt.bits - 1)):
        field, fraction = divmod(code, steps)
        value = (fraction / steps + (field > 0)) * 2.0 ** (fmt.min_exponent + max(field - 1, 0))
        if value > fmt.max:
            value = torch.inf if fmt.has_infinity and fraction == 0 else torch.nan
        magnitudes.append(value)
    negatives = [-value for value in magnitudes]
    if not fmt.has_negative_zero:
        negatives[0] = torch.nan
    unused = [torch.nan] * (256 - (1 << fmt.bits))
    return torch.tensor(magnitudes + negatives + unused, dtype=torch.float64)
